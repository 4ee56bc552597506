"""Hosts that a real sshd serves: on loopback, or each in namespaces of its own."""

import os
import shlex
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.launch.jobs import wait_for
from tests.support.ranks import free_port
from tests.support.system import require, tool

_SSHD_CONFIG = """
HostKey {folder}/key
AuthorizedKeysFile {folder}/key.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
PermitUserRC no
AcceptEnv TEST_NODE PRETRAIN_TEST_*
SetEnv HOME={folder}
"""
_SSH_CONFIG = """
IdentityFile {folder}/key
IdentitiesOnly yes
StrictHostKeyChecking no
UserKnownHostsFile /dev/null
LogLevel ERROR
SendEnv PRETRAIN_TEST_*
"""


class Ssh:
    """Keys, servers, and an `ssh` that knows only them."""

    def __init__(self, folder, stack):
        self._folder, self._stack, self._sshd = folder, stack, tool("sshd")
        (folder / "bin").mkdir(parents=True)
        subprocess.run(
            [tool("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / "key"], check=True
        )
        (folder / "sshd_config").write_text(_SSHD_CONFIG.format(folder=folder))
        (folder / "config").write_text(_SSH_CONFIG.format(folder=folder))
        (folder / "bin/ssh").write_text(f'#!/bin/sh\nexec {tool("ssh")} -F {folder}/config "$@"\n')
        (folder / "bin/ssh").chmod(0o755)
        self.env = {"PATH": f"{folder}/bin:{os.environ['PATH']}"}
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)  # Debian's service would, and root's sshd needs it.

    def serve(self, address, port, inside=()):
        log = self._folder / f"{address}-{port}.log"
        log.touch()
        options = [
            "-D",
            "-E",
            log,
            "-f",
            self._folder / "sshd_config",
            "-o",
            f"ListenAddress={address}:{port}",
        ]
        _keep(self._stack, [*inside, self._sshd, *options])
        wait_for(lambda: "Server listening" in log.read_text(), "sshd", log.read_text)

    def name(self, host, address, port):
        with (self._folder / "config").open("a") as config:
            config.write(f"Host {host}\n HostName {address}\n Port {port}\n SetEnv TEST_NODE={host}\n")


def _keep(stack, command, **options):
    process = stack.enter_context(subprocess.Popen(command, **options))
    stack.callback(process.kill)
    return process


@contextmanager
def loopback_hosts(folder, names):
    with ExitStack() as stack:
        ssh, port = Ssh(folder, stack), free_port()
        ssh.serve("127.0.0.1", port)
        for name in names:
            ssh.name(name, "127.0.0.1", port)
        yield ssh


class Network:
    """Machines on a bridge that leads nowhere else. The bridge is in `login`.

    As on Debian, each machine's own name means 127.0.1.1 to itself.
    """

    def __init__(self, folder, stack, nodes):
        self.ssh, self._folder = Ssh(folder, stack), folder
        self.addresses = {name: f"10.77.0.{n}" for n, name in enumerate(["login", *nodes], start=1)}
        self._pids = {name: self._boot(name, folder, stack) for name in self.addresses}
        self._ip("login", "link add eth0 type bridge")
        for name in nodes:
            self._ip("login", f"link add name {name} type veth peer name eth0 netns {self._pids[name]}")
            self._ip("login", f"link set dev {name} master eth0 up")
        for name, address in self.addresses.items():
            self._ip(name, "link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up")
        for name in nodes:
            self._ip(name, f"route add default via {self.addresses['login']}")
            self.ssh.serve(self.addresses[name], 22, self.inside(name))
            self.ssh.name(name, self.addresses[name], 22)

    def inside(self, name):
        """What to put before a command to run it on that machine."""
        return [tool("nsenter"), f"--target={self._pids[name]}", "--net", "--mount", "--uts", "--wdns=/"]

    def unplug(self, name):
        """Its packets vanish, and nobody is told."""
        self._ip("login", f"link set dev {name} nomaster")

    def renumber(self, name, address):
        """It gets another address under the same name, as a pod that is replaced does."""
        old, self.addresses[name] = self.addresses[name], address
        self._ip(name, f"address delete {old}/24 dev eth0", f"address add {address}/24 dev eth0")
        self._ip(name, f"route replace default via {self.addresses['login']}")
        for each in self.addresses:
            self._write_hosts(each)

    def own_disk(self, name, path):
        """It gets an empty folder at that path, which no other machine sees. Returns it as we see it."""
        disk = Path(tempfile.mkdtemp(prefix=f"{name}-disk-", dir=self._folder))
        path.mkdir(exist_ok=True)
        subprocess.run([*self.inside(name), tool("mount"), "--bind", disk, path], check=True)
        return disk

    def _write_hosts(self, name):
        known = self.addresses | {"localhost": "127.0.0.1", name: "127.0.1.1"}
        hosts = self._folder / f"{name}.hosts"
        hosts.write_text("".join(f"{address} {host}\n" for host, address in known.items()))
        return hosts

    def _boot(self, name, folder, stack):
        hosts, lookup = self._write_hosts(name), folder / "nsswitch.conf"
        lookup.write_text("passwd: files\ngroup: files\nshadow: files\nhosts: files\n")
        script = (
            f"hostname {name} && mount --bind {shlex.quote(str(hosts))} /etc/hosts && "
            f"mount --bind {shlex.quote(str(lookup))} /etc/nsswitch.conf && echo up && exec cat"
        )
        command = [tool("unshare"), "--net", "--mount", "--uts", "sh", "-c", script]
        process = _keep(stack, command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        require(process.stdout.readline() == "up\n", "namespaces cannot be made here: that takes root")
        return process.pid

    def _ip(self, name, *commands):
        batch = [*self.inside(name), tool("ip"), "-batch", "-"]
        subprocess.run(batch, input="\n".join(commands), text=True, check=True)


@contextmanager
def network(folder, nodes):
    with ExitStack() as stack:
        yield Network(folder, stack, nodes)

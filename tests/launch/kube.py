"""A real Kubernetes API server on loopback. It has no nodes, so nothing that it is given ever runs."""

import json
import subprocess
from contextlib import ExitStack, contextmanager

from tests.launch.jobs import wait_for
from tests.support.ranks import free_port
from tests.support.system import tool

_TOKEN = "test-admin"


class Kube:
    def __init__(self, folder, port):
        self.config, self._folder = folder / "kubeconfig", folder
        server = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": _TOKEN}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.config.write_text(json.dumps(config | {"current-context": "test"}))

    def ctl(self, *arguments, given=""):
        command = [tool("kubectl"), f"--kubeconfig={self.config}", *arguments]
        return subprocess.run(
            command, input=given, env={"HOME": self._folder}, text=True, capture_output=True
        )


@contextmanager
def api_server(folder):
    port, (clients, peers) = free_port(), (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    key, log = folder / "key.pem", folder / "log"
    subprocess.run([tool("ssh-keygen"), "-q", "-t", "ecdsa", "-m", "PEM", "-N", "", "-f", key], check=True)
    (folder / "tokens.csv").write_text(f"{_TOKEN},admin,1,system:masters\n")
    etcd = [f"--data-dir={folder}/etcd", "--unsafe-no-fsync", f"--listen-peer-urls={peers}"]
    etcd += [f"--listen-client-urls={clients}", f"--advertise-client-urls={clients}"]
    server = [f"--etcd-servers={clients}", f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens.csv"]
    server += ["--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"]
    server += ["--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"]
    server += [f"--service-account-{flag}={key}" for flag in ("key-file", "signing-key-file")]
    server += ["--service-account-issuer=test"]
    with ExitStack() as stack, log.open("w") as output:
        processes = []
        for command in ([tool("etcd"), *etcd], [tool("kube-apiserver"), *server]):
            processes.append(
                stack.enter_context(subprocess.Popen(command, env={}, stdout=output, stderr=output))
            )
            stack.callback(processes[-1].kill)
        kube = Kube(folder, port)

        def is_ready():
            assert all(each.poll() is None for each in processes), log.read_text()
            return (
                "Serving securely" in log.read_text() and not kube.ctl("get", "namespace/default").returncode
            )

        wait_for(is_ready, "the API server", log.read_text)
        yield kube

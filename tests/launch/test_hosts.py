"""`pretrain run --hostfile`, over a real sshd on loopback."""

import socket

import pytest

from launcher.errors import InputError
from launcher.launch.hostfile import read_hostfile
from tests.launch.jobs import ENDLESS, PRETRAIN
from tests.launch.machines import loopback_hosts

SECRET = "hf_only-a-test-7c1f0e"


@pytest.fixture
def ssh(tmp_path):
    with loopback_hosts(tmp_path / "ssh", ["node1", "node2", "node3"]) as ssh:
        yield ssh


def run(job, runs, ssh, hosts, *words):
    (runs.folder / "hosts").write_text(hosts)
    job.env |= ssh.env
    return job.start(*PRETRAIN, "run", "--hostfile=hosts", *runs.arguments("run", ENDLESS, *words))


def test_a_host_file_is_read_in_order(tmp_path):
    (tmp_path / "hosts").write_text("\ufeff# ours\nb-2.site slots=8  # new\r\n\n me@a\n10.0.0.3\tslots=1\n")
    assert list(read_hostfile(tmp_path / "hosts").items()) == [
        ("b-2.site", 8),
        ("me@a", None),
        ("10.0.0.3", 1),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb slots=two", "hosts:2: 'b slots=two' is not a host"),
        ("a slots=0", "hosts:1: 'a slots=0' is not a host"),
        ("-v", "hosts:1: '-v' is not a host"),
        ("a\nb\na slots=2", "hosts:3: a is listed twice"),
        ("# nothing", "names no host"),
        (None, "cannot be read: No such file"),
    ],
)
def test_a_malformed_host_file_is_refused_with_its_line(tmp_path, text, message):
    if text:
        (tmp_path / "hosts").write_text(text)
    with pytest.raises(InputError, match=message):
        read_hostfile(tmp_path / "hosts")


@pytest.mark.slow
def test_variables_reach_every_node_and_secrets_leave_no_trace(new_job, runs, ssh):
    env = {"NCCL_DEBUG": "WARN", "HF_TOKEN": SECRET, "MY_SETTING": "a 'b' $c", "MY_OTHER": "stays here"}
    job = new_job(env=env | {"PRETRAIN_FORWARD": "MY_SETTING"})
    run(job, runs, ssh, "node1 slots=2\nnode2\n").next_step()
    assert [rank["host"] for rank in job.team()] == ["node1", "node1", "node2"]
    for rank in job.team():
        assert {name: rank["env"][name] for name in env} == env | {"MY_OTHER": None}
    assert not any(SECRET in " ".join(process.cmdline()) for process in job.processes())

    job.process.terminate()
    job.wait(75).assert_none_left()
    assert len(job.saved()) == 1 and SECRET not in job.output()
    assert not any(SECRET.encode() in path.read_bytes() for path in job.run.rglob("*") if path.is_file())


@pytest.mark.slow
def test_a_spare_replaces_a_node_whose_rank_died_and_ranks_end_with_their_supervisor(job, runs, ssh):
    run(job, runs, ssh, "node1\nnode2\nnode3\n", "recovery.spare_nodes=1").next_step()
    assert [rank["host"] for rank in job.team()] == ["node1", "node2"]
    job.ranks("node2")[0].kill()
    job.recovered(1)
    assert [rank["host"] for rank in job.team()] == ["node1", "node3"]
    assert [(fault["host"], fault["rank"]) for fault in job.events("fault")] == [("node2", 1)]
    job.process.kill()
    job.assert_none_left()


@pytest.mark.slow
def test_a_node_that_loses_a_gpu_is_left_out(job, runs, ssh):
    job.order("lose a GPU", "start", rank=1)
    run(job, runs, ssh, "node1\nnode2\n", "recovery.min_nodes=1").recovered(1)
    assert [rank["host"] for rank in job.team()] == ["node1"]
    assert [(fault["host"], fault["kind"]) for fault in job.events("fault")] == [("node2", "unfit")]


@pytest.mark.slow
def test_nodes_that_refuse_or_never_answer_are_named(job, runs, ssh):
    job.env["PRETRAIN_TEST_CONNECT_S"] = "5"
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as mute:
        closed.bind(("127.0.0.1", 0))
        ssh.name("closed", *closed.getsockname())
        ssh.name("mute", *mute.getsockname())
        run(job, runs, ssh, "node1\nclosed\nmute\n").wait(2).assert_none_left()
    for host in ("closed", "mute"):
        assert (
            f"Node {host} could not be started: ssh ended with status 255. Check that `ssh {host}`" in job.err
        )
    assert "Node node1" not in job.err and "Traceback" not in job.err


def test_spares_that_leave_no_node_to_train_are_refused(job, runs):
    job.start(*PRETRAIN, "run", *runs.arguments("run", "recovery.spare_nodes=1")).wait(2)
    assert "leaves none of the 1 at hand to train" in job.err

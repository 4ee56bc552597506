"""`pretrain run --hostfile`, over a real sshd on loopback."""

import socket

import pytest

from launcher.core.errors import InputError
from launcher.launch.hosts import read_hostfile, ssh_hosts
from tests.launch.jobs import ENDLESS, LATIN_1, PRETRAIN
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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "slots"),
    [
        (
            "# ours\nb-2.site slots=8  # new\r\n\n me@a\n10.0.0.3\tslots=1\n",
            {"b-2.site": 8, "me@a": None, "10.0.0.3": 1},
        ),
        ("a slots=8 the new one\nb slots=0\nfe80::1 slots=04,x", {"a": 8, "fe80::1": 4}),  # DeepSpeed
        (
            "a slots = 4 max-slots=8\nb max_slots=2 // c\nc cpu=3 user=me",
            {"a": 4, "b": 2, "me@c": 3},
        ),  # Open MPI
        ("a:4\nb:2 binding=user:0,1\na:2", {"a": 6, "b": 2}),  # MPICH and Intel MPI
        ("a\na\nb\nb\na", {"a": 3, "b": 2}),  # PBS, and `srun hostname`
    ],
)
def test_a_host_file_means_what_it_does_to_deepspeed_or_mpi(tmp_path, text, slots, encoding):
    (tmp_path / "hosts").write_text(text, encoding=encoding)
    assert [(name, host.slots) for name, host in read_hostfile(tmp_path / "hosts").items()] == [
        *slots.items()
    ]


def test_a_hosts_port_goes_to_ssh(tmp_path):
    (tmp_path / "hosts").write_text("a slots=2 port=2222")
    assert ssh_hosts(tmp_path / "hosts", 1, "train")[0].command[-4:-1] == ["-p", "2222", "a"]


def test_a_tensor_group_must_fit_every_node_before_any_is_reached(job, runs):
    (runs.folder / "hosts").write_text("a slots=2\nb slots=1\nc slots=1\n")
    job.env["PRETRAIN_SSH"] = "false"
    job.start(*PRETRAIN, "run", "--hostfile=hosts", *runs.arguments("run", "parallel.tensor=2")).wait(2)
    assert "parallel.tensor is 2, but a node has 1 ranks" in job.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb slots=two", "hosts:2: 'b slots=two' is not a host"),
        ("a slot=8", "hosts:1: 'a slot=8' is not a host"),
        ("a:22 slots=8", "hosts:1: 'a:22 slots=8' is not a host"),
        ("a slots=2\na slots=2", "hosts:2: a is listed twice"),
        ("a slots=0", "names no host"),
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
def test_variables_reach_every_node_without_a_trace_and_a_spare_that_does_not_fit_is_left(new_job, runs, ssh):
    env = {"NCCL_DEBUG": "WARN", "HF_TOKEN": SECRET, "MY_SETTING": f"a 'b' $c {LATIN_1}", "MY_OTHER": "local"}
    job = new_job(env=env | {"PRETRAIN_FORWARD": "MY_SETTING"})
    (runs.folder / LATIN_1).mkdir()
    runs.recipe = runs.recipe.rename(runs.folder / LATIN_1 / "recipe.yaml")
    words = ["recovery.spare_nodes=1", "recovery.min_nodes=1"]
    run(job, runs, ssh, "node1 slots=2\nnode2\nnode3 slots=3\n", *words).next_step()
    job.ranks("node2")[0].kill()
    job.recovered(1)  # Five ranks cannot split the batch.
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
    assert "leaves none of the 1 node(s) to train" in job.err

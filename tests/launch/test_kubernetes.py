"""`pretrain show kubernetes`, and the other files for clouds."""

import json
import re
import shlex
from string import Template

import pytest
import typer
import yaml

from launcher.cli import application
from launcher.launch.cluster_env import ClusterEnv, read_cluster_env
from launcher.recipe.load import load_recipe, recipe_from_text
from tests.launch.jobs import ROOT
from tests.launch.kube import api_server
from tests.support.commands import pretrain, refusal

REMOTE = "--set=checkpoint.remote=s3://bucket/run"
ODD = [
    "output=runs/My Run_$(HOME) é" + "x" * 60,
    'eval.prompts=["$(AWS_SECRET_ACCESS_KEY): é # y", "---"]',
]
RUN = typer.main.get_command(application(["run"])).commands["run"]


def manifest(*flags):
    return pretrain("show", "kubernetes", "--recipe=7b", *flags)


def by_kind(resources):
    return {each["kind"]: each for each in resources}


def test_the_pods_run_the_recipe_and_find_each_other():
    found = by_kind(yaml.safe_load_all(manifest(REMOTE, "--nodes=4", "--secret=keys")))
    job, template = found["Job"], found["Job"]["spec"]["template"]
    pod, (container,) = template["spec"], template["spec"]["containers"]
    given = RUN.make_context("run", container["command"][2:]).params
    node = read_cluster_env(given["nodes"], given["node_rank"], given["head"], {"JOB_COMPLETION_INDEX": "3"})
    assert node == ClusterEnv(4, 3, f"{job['metadata']['name']}-0.{pod['subdomain']}", 29400)
    assert job["spec"]["completions"] == job["spec"]["parallelism"] == 4
    assert given["nproc"] == container["resources"]["limits"]["nvidia.com/gpu"] == 8
    assert container["envFrom"] == [{"secretRef": {"name": "keys", "optional": False}}]

    service, policy, own = found["Service"], found["NetworkPolicy"]["spec"], template["metadata"]["labels"]
    assert (service["metadata"]["name"], service["spec"]["selector"]) == (pod["subdomain"], own)
    assert policy["podSelector"] == {"matchLabels": own}
    assert policy["ingress"] == [{"from": [{"podSelector": {"matchLabels": own}}]}]

    mounts = {each["mountPath"]: each["name"] for each in container["volumeMounts"]}
    volumes = {each["name"]: each for each in pod["volumes"]}
    folder, _, file = given["recipe"].rpartition("/")
    assert volumes[mounts[folder]]["configMap"]["name"] == found["ConfigMap"]["metadata"]["name"]
    assert (
        file in found["ConfigMap"]["data"] and volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"
    )
    rules = [each for each in job["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in each]
    assert {each["action"]: each["onExitCodes"]["values"] for each in rules} == {
        "Ignore": [75],
        "FailJob": [2],
    }


@pytest.mark.slow
def test_the_api_server_accepts_the_manifest_and_text_stays_text(tmp_path):
    flags = [REMOTE, *(f"--set={each}" for each in ODD), "--secret=1e3", "--service-account=y"]
    on_a_volume = manifest("--claim=shared", "--gpus-per-node=0", "--nodes=1", "--job-name=" + "a" * 52)
    with api_server(tmp_path) as kube:

        def dry_run(text):
            return kube.ctl("create", "--dry-run=server", "--validate=strict", "-ojson", "-f-", given=text)

        odd, plain = dry_run(manifest(*flags)), dry_run(on_a_volume)
        mistyped = dry_run(on_a_volume.replace("subdomain", "subDomain"))
    assert (odd.returncode, odd.stderr, plain.returncode, plain.stderr) == (0, "", 0, "")
    assert "unknown field" in mistyped.stderr

    found = by_kind(map(json.loads, re.findall(r"(?ms)^\{.*?^\}", odd.stdout)))
    assert found.keys() == {"ConfigMap", "NetworkPolicy", "Service", "Job"}
    stored = recipe_from_text(found["ConfigMap"]["data"]["recipe.yaml"], tmp_path / "recipe.yaml").recipe
    assert stored == load_recipe("7b", [REMOTE.removeprefix("--set="), *ODD]).recipe
    assert "$(" not in json.dumps(found["Job"])
    # A server drops the fields of a feature that it lacks.
    assert {"successPolicy", "podFailurePolicy", "backoffLimitPerIndex"} <= found["Job"]["spec"].keys()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "checkpoint.remote is not set.*--claim"),
        (["--claim=shared", "--set=output=/runs/7b"], "outside the claim's volume"),
        ([REMOTE, "--nodes=3"], "global_batch is 1024"),
        ([REMOTE, "--job-name=7b"], "begin with a letter"),
        ([REMOTE, "--secret=KEY=hunter2"], "--secret must name a Kubernetes object, in [^=]*$"),
        ([REMOTE, "--image=a b"], "--image is 'a b'"),
        ([REMOTE, f"--set=eval.prompts=[hf_{'a1' * 17}]"], "eval.prompts holds a secret"),
    ],
)
def test_a_job_that_could_only_fail_is_refused(flags, said):
    assert re.search(said, refusal("show", "kubernetes", "--recipe=7b", *flags))


def test_files_that_the_pods_would_lack_are_named(tmp_path, caplog):
    (tmp_path / "a.txt").touch()
    manifest(REMOTE, f"--set=data.sources={{mine: {tmp_path}/*.txt}}")
    assert f"will not have this machine's {tmp_path}/*.txt" in caplog.text


def test_the_flags_need_a_manifest_and_that_needs_a_recipe():
    assert "--recipe R" in refusal("show", "kubernetes") and "for a manifest" in refusal(
        "show", "7b", "--nodes=2"
    )


def test_the_skypilot_example_runs_a_recipe_that_fits_its_nodes():
    task = yaml.safe_load((ROOT / "examples/skypilot.yaml").read_text())
    urls = {name: f"s3://bucket/{name}" for name in task["envs"]}
    words = shlex.split(Template(task["run"]).substitute(urls).splitlines()[-1])
    given = RUN.make_context("run", words[words.index("run") + 1 :]).params
    recipe = load_recipe(given["recipe"], given["overrides"]).recipe
    gpus = task["num_nodes"] * int(task["resources"]["accelerators"].partition(":")[2])
    assert (recipe.checkpoint.remote, recipe.data.cache) == (urls["RUN_URL"], urls["CACHE_URL"])
    assert recipe.train.global_batch % gpus == 0

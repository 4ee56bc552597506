"""Runs whose model, teacher, tokenizer and data come from a hub whose branches move."""

import json
import logging
import os
import shutil
import sys
from functools import partial

import huggingface_hub
import pytest
import torch
from safetensors.torch import save

from launcher import cli
from launcher.checkpoint.store import committed
from launcher.cli.data import prepare
from launcher.cli.request import check_start, download_models
from launcher.core.commits import Commits
from launcher.core.errors import InputError
from launcher.core.hub import Offline
from launcher.data.corpus import open_corpus
from launcher.data.opening import unprepared_hub_sources
from launcher.data.tokenizer import load_tokenizer
from launcher.recipe.hf_config import config_from_shape
from launcher.recipe.load import load_recipe
from launcher.recipe.sections import Data, Source
from launcher.recipe.shape import ModelShape
from launcher.sweep.executors import SlurmJobs
from launcher.train.spec import read_spec
from tests.launch.stand_in import StandIn
from tests.support.hub import purge, serving, use_hub
from tests.support.ranks import start
from tests.support.runs import Runs, assert_identical

pytestmark = pytest.mark.slow

SHAPE = ModelShape(layers=1, hidden=16, heads=2, kv_heads=2, head_dim=8, ffn=24, vocab=260)
MODELS = ["model=null", "model.init_from=acme/parent", "distill.teacher=acme/teacher", "train.steps=4"]
DATA = ["data.sources={web: acme/text}", "data.validation={path: acme/held}"]
DATASETS = ("datasets/acme/text", "datasets/acme/held")


def model_files(seed):
    """Config, weights, tokenizer and generation settings all differ between seeds."""
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name if name.startswith("lm_head") else f"model.{name}": torch.randn(size, generator=generator) / 4
        for name, size in SHAPE.tensors().items()
    }
    tokenizer = load_tokenizer("bytes").files()
    if seed >= 100:
        tokenizer = {name: text.replace(b"endoftext", b"other_end") for name, text in tokenizer.items()}
    return tokenizer | {
        "config.json": json.dumps(config_from_shape(SHAPE, 64) | {"rms_norm_eps": 1e-3 * seed}).encode(),
        "generation_config.json": json.dumps({"top_k": seed}).encode(),
        "model.safetensors": save(weights, {"format": "pt"}),
    }


def dataset_files(label):
    lines = (json.dumps({"text": f"{label} has row {n * n}."}) + "\n" for n in range(60))
    return {"train.jsonl": "".join(lines).encode()}


class Site:
    """A hub, a user's caches, and a folder of runs."""

    def __init__(self, hub, folder):
        self.hub, self.runs, self.home = hub, Runs(folder), folder / "hf"
        self.first = self.push(1, "main", "v1")

    def push(self, seed, *branches):
        """Every repository gets a commit. Returns those by the names that a checkpoint records."""
        files = {"acme/parent": model_files(seed), "acme/teacher": model_files(seed + 1)}
        files |= {name: dataset_files(f"{name} {seed}") for name in DATASETS}
        return {f"{name}@main": self.hub.push(name, each, *branches) for name, each in files.items()}

    def purge(self):
        purge(self.home, self.runs.folder / "cache")
        self.hub.requests.clear()

    def start(self, name, *words, offline=False, **more):
        before = partial(use_hub, self.hub.url, self.home, offline)
        return self.runs.start(name, *MODELS, *words, before=before, **more)

    def command(self, *arguments, env=None):
        (ended,) = start(1, _command, self.hub.url, self.home, [str(each) for each in arguments], env=env)
        assert ended.status == 0, ended.output
        return ended.output

    def overrides(self, name, *words):
        return [f"output={self.runs.folder / name}", *MODELS, *words]

    def recipe(self, name, *words):
        return load_recipe(self.runs.recipe, self.overrides(name, *words)).recipe

    def spec(self, name, *words, allow_change=False):
        return read_spec(self.recipe(name, *words), allow_change=allow_change)

    def pins(self, name):
        return {path.read_text() for path in self.runs.folder.glob(f"{name}/.hub-commits/*")}


def _command(url, home, arguments):
    use_hub(url, home)
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]
    sys.argv = ["pretrain", *arguments]
    cli.main()


@pytest.fixture
def site(tmp_path, monkeypatch):
    with serving() as hub:
        site = Site(hub, tmp_path)
        use_hub(hub.url, site.home, patch=monkeypatch)
        yield site


def test_after_a_purge_a_run_goes_on_from_its_commits_though_the_branches_have_moved(site):
    runs = site.runs
    site.start("whole", *DATA)
    site.start("run", *DATA, "--stop-after=1", status=75)
    assert runs.saved("run")[0].commits == site.first
    site.hub.requests.clear()
    site.start("run", *DATA, "--stop-after=2", status=75)
    assert not site.hub.requests

    later = site.push(100)
    site.purge()
    purge(runs.folder / "run/.hub-commits", runs.folder / "whole/.hub-commits")
    shutil.copytree(committed(runs.folder / "run")[-1], fork := runs.folder / "fork/checkpoints/step-000002")
    # A new run takes the new commits, and leaves them in the caches.
    site.command("prepare", *runs.arguments("new", *MODELS, *DATA))
    assert {path.read_text() for path in runs.folder.glob("new/.hub-commits/*")} == set(later.values())

    site.hub.requests.clear()
    site.command("prepare", *runs.arguments("run", *MODELS, *DATA))
    assert not [path for path in site.hub.requests if "/main" in path or "acme/parent" in path]
    site.hub.requests.clear()
    site.start("run", *DATA)
    site.start("branch", *DATA, f"train.branch_from={fork}")
    assert_identical(runs, "run", "whole")
    assert runs.curve("branch") == runs.curve("whole")[2:]
    assert runs.saved("branch")[0].commits == site.first
    assert json.loads((runs.folder / "run/final/generation_config.json").read_text())["top_k"] == 1

    scores = json.loads(site.command("eval", runs.folder / "run", "--teacher=acme/teacher", "--json"))
    logged = runs.metrics("run")[-1]
    shared = {name for name in scores if name.startswith("eval_") and name in logged}
    assert len(shared) > 3 and all(scores[name] == pytest.approx(logged[name]) for name in shared)
    assert "text 1 " in site.command("samples", runs.folder / "run", "--step=1")
    assert not site.hub.requests


def test_requests_do_not_grow_with_the_ranks(site):
    counts = []
    for ranks in (1, 3):
        site.purge()
        site.start(f"on-{ranks}", *DATA, "train.steps=1", ranks=ranks)
        counts.append(sorted(site.hub.requests))
    assert counts[0] == counts[1]


def test_submit_fetches_the_models_for_a_job_without_a_network(site, tmp_path):
    slurm = StandIn(tmp_path / "bin")
    slurm.command("sbatch", "echo 7")
    for name in ("squeue", "sinfo", "scontrol", "sacct", "scancel", "srun"):
        slurm.command(name, "true")
    env = {"PATH": f"{slurm.folder}:{os.environ['PATH']}"}
    submit = ["submit", "--set=slurm.gpus_per_node=0"]

    said = site.command(*submit, *site.runs.arguments("run", *MODELS, *DATA), "--dry-run", env=env)
    size = f"{len(model_files(1)['model.safetensors']) / 1000:.3g} kB"
    assert (
        f"Would download the weights of acme/parent (commit {site.first['acme/parent@main'][:8]}): {size}"
        in said
    )
    assert "lacks data.sources.web and data.validation" in said and "`pretrain prepare`" in said
    assert not list(site.home.rglob("*.safetensors")) and not (tmp_path / "run").exists()

    said = site.command(*submit, *site.runs.arguments("run", *MODELS), env=env)
    assert said.count("Downloading the weights") == 2 and "pretrain prepare" not in said
    assert not [path for path in site.hub.requests if "datasets" in path]

    # While the job waits, another program moves the cache's branches on, and fetches only the configs.
    site.push(100)
    for name in ("acme/parent", "acme/teacher"):
        huggingface_hub.hf_hub_download(name, "config.json")
    site.start("run", offline=True)
    assert site.runs.saved("run")[0].commits.items() < site.first.items()


def test_offline_weights_that_were_cached_without_their_tokenizer_are_refused(site, monkeypatch):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    longer = site.runs.folder / "longer"
    longer.mkdir()
    for name, content in load_tokenizer("bytes").files().items():
        (longer / name).write_bytes(content)
    tokenizer = AutoTokenizer.from_pretrained(longer)
    tokenizer.add_tokens(["river"])  # It fits into the model's padding.
    tokenizer.save_pretrained(longer)
    AutoModelForCausalLM.from_pretrained("acme/parent")

    def spec(*words, offline):
        use_hub(site.hub.url, site.home, offline, monkeypatch)
        return site.spec("run", "distill=null", f"data.tokenizer={longer}", *words)

    for words in ([], ["data.replace_tokenizer=true"], ["data.tokenizer=null"]):
        with pytest.raises(Offline, match="acme/parent is not fully cached"):
            spec(*words, offline=True)
    assert spec(offline=False).extension.old_ids == spec(offline=True).extension.old_ids == 257


def test_a_sweep_fetches_them_before_it_queues_a_trial(site):
    class Submission:
        recipe = load_recipe(site.runs.recipe, [f"output={site.runs.folder / 'trial'}", *MODELS]).recipe

        def queue(self, code):
            queued.append(len(list(site.home.glob("hub/*/snapshots/*/model.safetensors"))))

    queued = []
    SlurmJobs(1, lambda *_: Submission(), download_models).start(
        site.runs.folder / "trial", site.runs.recipe, [], None
    )
    assert queued == [2]


@pytest.mark.parametrize(
    "words",
    [
        ["model.revision=v1", "distill=null"],
        ["model.revision=v1", "distill=null", "data.tokenizer=acme/parent"],
        ["model.revision=v1", "distill=null", "model.init_from=null", "model.hf=acme/parent"],
        ["model.revision=v1", "distill.revision=v1", "model.hf=acme/parent"],
        ["model.init_from=null", "model={layers: 1, hidden: 8, heads: 1, ffn: 8}", "distill.revision=v1"],
        ["model.revision=v1", "distill=null", "data.tokenizer=acme/teacher", "data.tokenizer_revision=v1"],
    ],
)
def test_a_revision_holds_for_every_file_of_its_repository(site, words):
    site.push(100)
    assert site.spec("run", *words).tokenizer.eos_token == "<|endoftext|>"
    assert {path.split("/")[4] for path in site.hub.requests} <= {"v1", *site.first.values()}


def test_a_hub_model_without_a_tokenizer_trains_on_token_files_as_a_folder_does(site):
    site.hub.push("acme/bare", {name: each for name, each in model_files(1).items() if "token" not in name})
    assert site.spec("run", "model.init_from=acme/bare", "distill.teacher=acme/bare").tokenizer is None


def test_a_models_own_code_comes_from_its_commit(site):
    from tests.train.test_external_models import OWN_CODE

    classes = {"AutoConfig": "bigram.Config", "AutoModelForCausalLM": "bigram.Bigram"}
    config = json.dumps({"model_type": "bigram", "vocab_size": 257, "auto_map": classes}).encode()
    code = b"from .more import x" + OWN_CODE.format(marker=str(site.runs.folder / "it ran")).encode()
    site.hub.push("acme/bigram", {"config.json": config, "bigram.py": code, "more.py": b"x = 1"}, "v1")
    site.hub.push("acme/bigram", {"config.json": config, "bigram.py": b"raise SystemError"})
    words = ["model.init_from=null", "distill=null", "model.hf=acme/bigram", "model.revision=v1"]
    words += ["trust_code=[acme/bigram]", "data.tokenizer=bytes"]
    site.start("run", *words, "--stop-after=1", status=75)
    carried = committed(site.runs.folder / "run")[-1] / "tokenizer"
    assert {path.name: path.read_bytes() for path in carried.glob("*.py")} == {
        "bigram.py": code,
        "more.py": b"x = 1",
    }
    site.hub.requests.clear()
    site.start("other", *words, "--stop-after=1", status=75)
    assert not site.hub.requests


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.revision=v1", "model.hf=acme/teacher"], "model.revision is ambiguous"),
        (["model.revision=v1", "model.init_from=LOCAL"], "model.revision is for a hub id"),
        (["distill.revision=v1", "distill.teacher=LOCAL"], "distill.revision is for a hub id"),
        (["data.tokenizer_revision=v1", "data.tokenizer=LOCAL"], "tokenizer_revision is for a hub id"),
        (["model.revision=v9"], "no revision 'v9'.*Set model.revision"),
        (["distill.revision=v9"], "no revision 'v9'.*Set distill.revision"),
        (["data.tokenizer_revision=v9", "data.tokenizer=acme/parent"], "Set data.tokenizer_revision"),
    ],
)
def test_a_revision_that_cannot_hold_is_refused_by_name(site, words, message):
    (local := site.runs.folder / "local").mkdir()
    for name, content in model_files(1).items():
        (local / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        site.spec("run", *(word.replace("LOCAL", str(local)) for word in words))


def test_a_changed_revision_is_judged_by_its_content(site):
    own = ["data.tokenizer=acme/parent"]
    site.start("run", *own, "--stop-after=1", status=75)
    site.hub.push("acme/parent", model_files(1) | {"README.md": b"More"}, "same")
    site.hub.push("acme/teacher", model_files(2) | {"README.md": b"More"}, "same")
    retrained = {"model.safetensors": model_files(7)["model.safetensors"]}
    site.hub.push("acme/parent", model_files(1) | retrained, "retrained")
    site.hub.push("acme/teacher", model_files(2) | retrained, "retrained")
    site.push(100)
    site.hub.push("acme/parent", model_files(100), "renamed")

    site.spec("run", *own, f"model.revision={site.first['acme/parent@main']}")
    with pytest.raises(InputError, match=r"model\.revision is now retrained.*would be ignored"):
        site.spec("run", *own, "model.revision=retrained", allow_change=True)
    with pytest.raises(InputError, match=r"data\.tokenizer: acme/parent"):
        site.spec("run", *own, "data.tokenizer_revision=renamed", allow_change=True)
    assert "--allow-change" in site.start("run", *own, "distill.revision=retrained", status=2)
    site.start("run", *own, "model.revision=same", "distill.revision=same", "data.tokenizer_revision=same")
    assert not site.runs.saved("run")[0].position.changes

    same = [*own, "model.revision=same", "distill.revision=same", "data.tokenizer_revision=same"]
    site.hub.push("acme/teacher", model_files(2) | {"config.json": model_files(9)["config.json"]}, "config")
    with pytest.raises(InputError, match=r"teacher config rms_norm_eps: 0\.002 -> .*\n.*--allow-change"):
        site.spec("run", *same, "distill.revision=config")
    site.spec("run", *same, "distill.revision=config", allow_change=True)


def test_a_revision_that_is_removed_is_compared_as_main(site):
    words = ["distill=null", "data.tokenizer=acme/teacher"]
    model, tokenizer = "model.revision=v1", "data.tokenizer_revision=v1"
    site.start("run", *words, model, tokenizer, "--stop-after=1", status=75)
    site.push(100)
    with pytest.raises(InputError, match=r"model\.revision is now main.*set it back to v1"):
        site.spec("run", *words, tokenizer)
    with pytest.raises(InputError, match=r"data\.tokenizer: acme/teacher"):
        site.spec("run", *words, model)

    branch = [*words, model, tokenizer, f"train.branch_from={site.runs.folder / 'run'}"]
    reasons = {
        "seed=5": "orders the samples",
        "data.validation=0.3": "held out",
        "optimizer.name=sgd": "state",
    }
    for change, reason in reasons.items():
        with pytest.raises(
            InputError, match=f"cannot branch.*\n  {change.partition('=')[0]}: .*\n.*{reason}"
        ):
            site.spec("branch", *branch, change)


def test_a_run_that_copies_its_config_from_another_takes_that_runs_commit(site):
    words = ["distill=null", "model.hf=acme/parent"]
    site.start("run", *words, "model.revision=v1", "train.steps=1")
    site.push(100)
    commits = site.spec("next", *words, f"model.init_from={site.runs.folder / 'run'}").commits
    assert commits.known == {"acme/parent@main": site.first["acme/parent@main"]}


@pytest.mark.parametrize("command", ["prepare", "submit", "run"])
def test_a_start_that_was_refused_takes_the_push_that_mends_it(site, command, caplog):
    def fetch():
        if command == "submit":
            return download_models(site.recipe("run"))
        return prepare(recipe=str(site.runs.recipe), overrides=site.overrides("run"))

    caplog.set_level(logging.INFO, "launcher")
    early = site.hub.push("acme/parent", {n: each for n, each in model_files(1).items() if "safet" not in n})
    if command == "run":
        said = site.start("run", status=2)
    else:
        with pytest.raises(InputError) as caught:
            fetch()
        said = str(caught.value)
    assert f"(commit {early[:8]}) has no model.safetensors" in said
    mended = site.hub.push("acme/parent", model_files(1))
    fetch()
    assert mended in site.pins("run")
    assert f"acme/parent@main is commit {mended}, from the hub." in caplog.text


@pytest.mark.parametrize("offline", [False, True], ids=["dropped", "offline"])
def test_submit_leaves_the_weights_to_the_job_if_it_cannot_reach_the_hub(site, offline, monkeypatch, caplog):
    site.spec("run")
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    site.hub.failing.add("everything")
    use_hub(site.hub.url, site.home, offline, patch=monkeypatch)
    download_models(site.recipe("run"))
    assert caplog.text.count("so the job will need the hub") == 2

    # `plan` and the first release fetch no generation settings.
    for path in site.home.glob("hub/*/snapshots/*/generation_config.json"):
        path.unlink()
    check_start(site.recipe("other"), allow_change=False)
    download_models(site.recipe("other"))


def _open_text(url, home, data, recorded):
    use_hub(url, home)
    open_corpus(data, load_tokenizer("bytes"), 257, commits=Commits(recorded))


@pytest.fixture
def prepared(site):
    """Data whose tokens were made for a checkpoint's commit, after the branch had moved."""
    data = Data(seq_len=1, cache=str(site.runs.folder / "cache"), sources={"web": "acme/text"})
    site.hub.push("datasets/acme/text", dataset_files("later") | {"test.jsonl": b'{"text": "Held out."}'})
    (ended,) = start(1, _open_text, site.hub.url, site.home, data, site.first)
    assert ended.status == 0, ended.output
    return data


def test_tokens_made_for_a_recorded_commit_serve_new_runs_with_no_other_split(site, prepared):
    tokenizer = load_tokenizer("bytes")
    assert not unprepared_hub_sources(prepared, tokenizer, 257, Commits())
    both = prepared.model_copy(update={"validation": Source(path="acme/text", split="test")})
    assert len(unprepared_hub_sources(both, tokenizer, 257, Commits())) == 2


def test_a_run_of_the_first_release_records_the_commit_that_is_noted_beside_its_tokens(site, prepared):
    ref, tokenizer = "datasets/acme/text@main", load_tokenizer("bytes")
    source = Source(path="acme/text", cached_tokens=open_corpus(prepared, tokenizer, 257).fingerprints["web"])
    (index,) = site.runs.folder.glob("cache/*/tokens/*/index.json")
    index.with_name("version.json").write_text(json.dumps(site.first[ref]))
    purge(index.parents[2] / "commits")
    commits = Commits()
    open_corpus(prepared.model_copy(update={"sources": {"web": source}}), tokenizer, 257, commits=commits)
    assert commits.known == {ref: site.first[ref]}

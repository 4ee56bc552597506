"""Follow the README and each guide as a reader would, all in one folder that begins empty."""

import re
import sys
import sysconfig
from contextlib import chdir
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

from launcher.recipe.load import shipped_folder
from tests.cli.test_entry_points import command
from tests.cli.test_installed import build_wheel
from tests.docs.pages import GUIDES, README, ROOT, blocks
from tests.docs.shells import forked, in_bash
from tests.support.runs import read_checkpoint

pytestmark = pytest.mark.slow

FIRST = ROOT / "docs/guides/first-run.md"
SMALLER = """
model: {hidden: 32, ffn: 64}
data: {seq_len: 32}
train: {global_batch: 12}
eval: {tokens: 2K, sample_tokens: 4}
log: {tensorboard: false, report: false}
"""
# What the output must show, beyond each command's exit status. tests/launch covers Slurm.
SHOWS = {
    "README": [r"It fits on 64 x H100-SXM: about 18 days and \$103,000"],  # as in its picture
    "first-run": ["runs/tiny is finished, at step 200", r"Restarts +0"],
    "planning": [r"\$2\.10 a GPU-hour"],
    "your-text": [r"corpus/\w+\.txt:\d+"],
    "your-machines": ["on 2 x cpu"],
    "cloud": ["Resuming from runs/elsewhere/checkpoints/step-000020", "s3://.* is finished"],
    "monitoring": [r"step 102, row 0: python, sample \d+, loss \d"],
    "branching": ["2 x cpu: fsdp", r"eval_loss/manual( +\d\.\d+){4}", "runs/long is finished"],
    "evaluating": ["eval_task/questions/bits_per_byte"],
    "pretrained": ["runs/continued is finished", "acceptance_rate"],
    "large-models": ["(?i)pipeline 16", "runs/tiny-moe is finished"],
    "sweeps": [r"a validation loss of 2\.4"],
    "python": ["runs/bigram is finished"],
}


@dataclass
class Reader:
    run: object
    """Runs one command in the working folder."""
    folder: Path
    first_output: str = ""

    def follow(self, page, bucket_url=None):
        output = ""
        for block in blocks(page):
            if not block.needs or (block.needs == "bucket" and bucket_url):
                for line in block.commands:
                    if line.startswith("pip install"):  # The tests' environment has every extra.
                        continue
                    status, said = self.run(line.replace("s3://bucket", bucket_url or "s3://bucket"))
                    assert status == (75 if "--stop-after" in line else 0), f"{line}\n{said}"
                    output += said
        return output


def install_wheel(folder):
    """Install a built wheel in a new environment, which borrows the dependencies from this one."""
    command(sys.executable, "-m", "venv", "--without-pip", folder)
    (site,) = folder.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    with chdir(folder):
        install = f"python -m pip install --no-deps --no-index --ignore-installed {build_wheel(folder)}"
        _, said = in_bash(f"{install} && python -c 'import launcher; print(launcher.__file__)'", folder)
    assert said.endswith(f"{site}/launcher/__init__.py\n"), said
    return folder


@pytest.fixture(scope="module", params=["shrunk", pytest.param("as-written", marks=pytest.mark.extended)])
def reader(request, tmp_path_factory):
    """A reader who has followed the first guide."""
    folder = tmp_path_factory.mktemp("first-run")
    if request.param == "shrunk":
        for name in ("tiny.yaml", "tiny-moe.yaml"):  # A local file takes the place of a shipped one.
            (folder / name).write_text(f"extends: {shipped_folder() / name}{SMALLER}")
        reader = Reader(forked, folder)
    else:
        reader = Reader(partial(in_bash, environment=install_wheel(tmp_path_factory.mktemp("venv"))), folder)
    with chdir(folder):
        reader.first_output = reader.follow(FIRST)
    return reader


@pytest.mark.parametrize(
    "page", [README, *(page for page in GUIDES if page.stem != "slurm")], ids=lambda page: page.stem
)
def test_a_guide_does_what_it_says(page, reader, monkeypatch, request):
    monkeypatch.chdir(reader.folder)
    bucket_url = request.getfixturevalue("s3").url if page.stem == "cloud" else None
    output = reader.first_output if page == FIRST else reader.follow(page, bucket_url)
    (reader.folder / f"{page.stem}.log").write_text(output)
    assert [pattern for pattern in SHOWS[page.stem] if not re.search(pattern, output)] == [], output


def test_the_example_of_the_checkpoint_format_rebuilds_a_tensor(reader, monkeypatch):
    monkeypatch.chdir(reader.folder)
    (example,) = (each for each in blocks(ROOT / "docs/reference/formats.md") if each.language == "python")
    exec(example.text, names := {})
    _, state = read_checkpoint(names["folder"])
    assert (names["tensor"] == state[names["wanted"], "weight"].numpy()).all()

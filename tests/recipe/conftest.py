import textwrap
from pathlib import Path

import pytest

from launcher.core.errors import InputError
from launcher.recipe.load import load_recipe

PARENT = """\
model:
  layers: 2
  hidden: 48
  heads: 6
  ffn: 96
data:
  tokenizer: bytes
  sources:
    web: {path: some/dataset, config: small, weight: 3}
    code: {path: code/*.jsonl, weight: 1}
train:
  steps: 10
  global_batch: 100
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file into the working folder, which already holds parent.yaml."""
    monkeypatch.chdir(tmp_path)
    Path("parent.yaml").write_text(PARENT)

    def write(content, name="child.yaml"):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
        return path

    return write


@pytest.fixture
def load(write):
    """The recipe of a file whose first line extends parent.yaml, and whose second starts `text`."""

    def load(text="", *overrides):
        return load_recipe(write(f"extends: parent.yaml\n{textwrap.dedent(text)}"), overrides).recipe

    return load


@pytest.fixture
def refusal(load):
    """The message with which `load` refuses."""

    def refusal(text="", *overrides):
        with pytest.raises(InputError) as caught:
            load(text, *overrides)
        return str(caught.value)

    return refusal

import textwrap

import pytest

from launcher.sweep.file import load_sweep


@pytest.fixture
def load(tmp_path):
    def load(text, head="recipe: tiny\n"):
        (tmp_path / "search.yaml").write_text(f"{head}{textwrap.dedent(text)}\noutput: {tmp_path / 'out'}")
        return load_sweep(tmp_path / "search.yaml")

    return load

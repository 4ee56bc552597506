"""Which edits to a factory's code a run notices."""

import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from launcher.core.errors import SettingError
from launcher.model.external.factory import factory_model, source_fingerprint
from launcher.model.external.spec import ExternalModelSpec
from launcher.parallel.mesh import DistributedContext
from launcher.train.buffer_state import BufferState
from launcher.train.resume import _fingerprint_differences

SOURCE = b"""
class Net:
    def name(self, x, *, width=3):
        return f"{x['a']:>{width}} is {x!r}" if x else ""
"""
LAYERS = "from torch import nn\nclass Net(nn.Embedding):\n    scale = 1\n"
NETS = "import functools, own_layers\nbuild = functools.partial(own_layers.Net, 257, 8)\n"


def test_the_fingerprint_is_the_same_under_every_python():
    assert source_fingerprint(SOURCE) == "be8af961d93a8931"


def test_wording_and_layout_do_not_count_but_any_value_does():
    reworded = SOURCE.replace(b"Net:", b'Net:  # Mine.\n    """A net."""\n').replace(b"x, *", b"\n x, *")
    assert source_fingerprint(reworded) == source_fingerprint(SOURCE)
    edits = [(b"=3", b"=3.0"), (b"=3", b"=None"), (b"!r", b"!s"), (b'else ""', b"else None"), (b"*, ", b"")]
    assert len({source_fingerprint(SOURCE.replace(*edit)) for edit in [(b"", b""), *edits]}) == len(edits) + 1


@pytest.fixture
def fingerprints(tmp_path, monkeypatch):
    def of(layers=LAYERS, nets=NETS, library="library"):
        project = tmp_path / str(len(list(tmp_path.iterdir())))
        (project / library).mkdir(parents=True)
        (project / library / "own_layers.py").write_text(layers)
        (project / "own_nets.py").write_text(nets)
        with monkeypatch.context() as patch:
            patch.chdir(project)
            patch.syspath_prepend(Path(project, library))
            model = factory_model("own_nets:build", {}, vocab=257, seq_len=16)
            found = model.code_fingerprints(model.meta_module)
        del sys.modules["own_layers"], sys.modules["own_nets"]
        return found

    return of


def changed(before, now):
    return [difference.key for difference in _fingerprint_differences(before, now)]


def test_an_edit_is_named_by_its_module_also_behind_a_partial(fingerprints):
    first = fingerprints()
    assert first == fingerprints()  # In another folder.
    assert first.keys() == {"model_code", "model_code.own_layers"}
    assert changed(first, fingerprints(nets=NETS.replace("8)", "8, max_norm=1)"))) == ["model_code"]
    assert changed(first, fingerprints(layers=LAYERS.replace("1", "2"))) == ["model_code.own_layers"]


def test_a_class_that_now_comes_from_another_module_is_an_edit():
    before, now = {"model_code": "1", "model_code.a": "2"}, {"model_code": "1", "model_code.b": "3"}
    assert changed(before, now) == ["model_code.a", "model_code.b"]


def test_installing_a_library_that_was_a_checkout_is_no_edit(fingerprints):
    checkout, installed = fingerprints(), fingerprints(library="site-packages")
    assert installed.keys() == {"model_code"}
    assert changed(checkout, installed) == changed(installed, checkout) == changed({}, checkout) == []


@pytest.mark.parametrize(
    "buffer",
    [torch.ones(8)[::2], torch.ones(1).expand(4), torch.ones(2, 3)[:1, 0], torch.eye(3).to_sparse()],
    ids=["strided", "expanded", "one strided element", "sparse"],
)
def test_a_buffer_of_any_layout_is_watched(buffer):
    module = nn.Module()
    module.register_buffer("table", buffer)
    spec = ExternalModelSpec("model.factory", nn.Module, None, vocab=1, context=1)
    vars(spec)["meta_module"] = module
    watch = BufferState(module, spec, DistributedContext.alone("cpu"))
    watch.refuse_changes()
    module.table = buffer * 2
    with pytest.raises(SettingError, match="changed the buffer table"):
        watch.refuse_changes()
    watch.restore(None)
    assert torch.equal(module.table.to_dense(), buffer.to_dense())

"""The contract of a factory, building without weights, and sizing by tracing."""

import json

import pytest
import torch
from torch import nn

from launcher.api import InputError, load_recipe, plan
from launcher.engines.build import network_of
from launcher.engines.frozen import Frozen
from launcher.model import skeleton
from launcher.model.factory import factory_model
from launcher.model.hugging_face import hf_model, pretrained
from launcher.recipe.hf_config import read_config, shape_from_config
from launcher.slices import WEIGHT, Slice
from tests.support.foreign import save_model

GOOD = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, vocab):
        super().__init__()
        self.embedding, self.head = nn.Embedding(vocab, 8), nn.Linear(8, vocab, bias=False)
        {more}

    def forward(self, {arguments}):
        x = self.embedding(tokens)
        return {result}
"""


def write(folder, more="", arguments="tokens", result="self.head(x)", name="Net"):
    (folder / "net.py").write_text(GOOD.format(more=more, arguments=arguments, result=result))
    return f"{folder / 'net.py'}:{name}"


def examined(name, **options):
    model = factory_model(name, options, vocab=50, seq_len=16)
    model.tensors()
    adapter = model.adapted()
    Frozen(adapter.network, skeleton.OwnWeights(model.construct, 0).fill, torch.float32, torch.device("cpu"))
    return adapter


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"name": "Nett"}, "no function or class named Nett"),
        ({"more": "import no_such_package"}, r"raised: ModuleNotFoundError.*net\.py:9"),
        ({"more": "1 +"}, "Importing .* failed: SyntaxError"),
        ({"more": "self.head.requires_grad_(False)"}, r"head\.weight, that is frozen"),
        ({"more": "self.gain = nn.Parameter(torch.ones(()))"}, "gain, of 0 dimensions"),
        ({"more": "self.norm = nn.BatchNorm1d(8)"}, "running statistics in norm"),
        ({"arguments": "tokens, mask"}, "the tokens as its only argument"),
        ({"result": "x"}, r"shape \[2, 8, 8\].*must return logits of shape \[2, 8, 50 or more\]"),
        ({"result": "{'loss': x}"}, "returns a dict"),
        ({"result": "self.head(x + x.mean(1, keepdim=True))"}, "not causal"),
    ],
)
def test_a_factory_that_breaks_the_contract_is_told_which_part(tmp_path, change, said):
    with pytest.raises(InputError, match=said):
        examined(write(tmp_path, **change))


def test_wrong_names_options_and_results_are_explained(tmp_path):
    with pytest.raises(InputError, match="unexpected keyword argument 'depth'"):
        examined(write(tmp_path), depth=3)
    with pytest.raises(InputError, match="neither installed nor in"):
        examined("no_such_module:build")
    with pytest.raises(InputError, match="returned a Fraction"):
        examined("fractions:Fraction")


@pytest.mark.parametrize(
    ("result", "fused"),
    [
        ("self.head(x)", True),
        ("self.head(x).float()", True),
        ("self.head(x), x.mean()", True),
        ("(z := self.head(x)), z.logsumexp(-1).square().mean()", False),
        ("self.head(x) * 2", False),
        ("self.head(x).mul_(2)", False),
        ("self.head(x).tanh()", False),
        ("self.head(x.flatten(0, 1)).view(*tokens.shape, -1)", False),
        ("[self.head(x), self.head(2 * x)][0]", False),
        ("x @ self.head.weight.T", False),
    ],
)
def test_the_loss_is_fused_only_if_the_head_has_the_last_word(tmp_path, result, fused):
    assert examined(write(tmp_path, result=result)).fused == fused


@pytest.mark.parametrize(
    "result",
    [
        "self.head(x).tanh() if self.training else self.head(x)",
        "(z := self.head(x), z.sum()) if self.training else self.head(x)",
    ],
)
def test_logits_that_are_used_for_more_in_training_alone_are_caught(tmp_path, result):
    module = examined(write(tmp_path, result=result)).network.module.train()
    with pytest.raises(InputError, match=r"Set train\.loss: plain"):
        module(torch.zeros(1, 4, dtype=torch.int64), lambda hidden, weight: hidden.sum(), torch.ones(()))


def test_published_weights_keep_their_type_and_a_config_cannot_name_code(tmp_path):
    save_model(tmp_path, "gemma2").bfloat16().save_pretrained(tmp_path)
    model = hf_model(str(tmp_path), {}, key="model.hf", trusted=False)
    assert {each.dtype for each in pretrained(tmp_path, model).parameters()} == {torch.bfloat16}
    (tmp_path / "config.json").write_text(
        json.dumps(read_config(str(tmp_path)) | {"attn_implementation": "some/kernel"})
    )
    with pytest.raises(InputError, match="trust_code"):
        hf_model(str(tmp_path), {}, key="model.hf", trusted=False)


def stack():
    model = nn.Sequential(*(nn.Linear(10, 10) for _ in range(6)))
    model[5].weight = model[0].weight
    nn.init.constant_(model[3].bias, 7)
    return model


def test_a_large_model_is_initialised_group_by_group_whatever_is_asked_for(monkeypatch):
    monkeypatch.setattr(skeleton, "_GROUP_ELEMENTS", 200)
    held = []

    def construct():
        model = stack()
        held.append(sum(p.numel() for p in model.parameters() if not p.is_meta))
        return model

    def rows(weights, name, start, stop):
        weights.fill(Slice(name, WEIGHT, (start, 0), data := torch.empty(stop - start, 10)))
        return data

    names = [f"{layer}.weight" for layer in range(5)]
    first, second = (skeleton.OwnWeights(construct, seed=3) for _ in range(2))
    whole = {name: rows(first, name, 0, 10) for name in names}
    assert all(torch.equal(rows(second, name, 4, 9), whole[name][4:9]) for name in reversed(names))
    assert len({each.sum().item() for each in whole.values()}) == 5 and max(held) < 250
    first.fill(Slice("3.bias", WEIGHT, (0,), bias := torch.empty(10)))
    assert (bias == 7).all()


def test_another_model_replaces_an_inherited_shape_and_its_options_have_types():
    words = {
        "model.options.n_layer": 2,
        "model.hf": "gpt2",
        "model.options.more": {"eps": 1e-5, "on": True, "x": "1"},
    }
    model = load_recipe("tiny", words).recipe.model
    assert (model.layers, model.vocab) == (None, None)
    assert model.options == {"n_layer": 2, "more": {"eps": 1e-5, "on": True, "x": "1"}}
    with pytest.raises(InputError, match=r"model\.layers describes the built-in decoder"):
        load_recipe("tiny", {"model.layers": 3, "model.hf": "gpt2"})


def test_a_configs_keys_can_be_changed_but_not_misspelt(tmp_path):
    save_model(tmp_path, "gemma2")
    deeper = hf_model(str(tmp_path), {"num_hidden_layers": 5}, key="model.hf", trusted=False)
    assert len(network_of(deeper).blocks) == 5
    with pytest.raises(InputError, match="Did you mean num_hidden_layers"):
        hf_model(str(tmp_path), {"num_hiden_layers": 5}, key="model.hf", trusted=False)
    with pytest.raises(InputError, match="the model has 64 positions"):
        plan(load_recipe("tiny", {"model.hf": str(tmp_path)}))


def test_tracing_counts_what_the_closed_form_does_and_only_the_experts_that_run(tmp_path):
    def planned(kind, **changes):
        model = save_model(tmp_path / kind, kind, **changes)
        found = plan(load_recipe("tiny", {"model.hf": str(tmp_path / kind), "data.seq_len": 64}))
        assert found.as_json()["parameters"] == model.num_parameters()
        return found.work.shape.flops_per_token(64)

    flops = planned("llama")
    assert flops == pytest.approx(
        shape_from_config(read_config(str(tmp_path / "llama")), "").flops_per_token(64), rel=0.01
    )
    # Two experts of half the width are as much work as one MLP, however many stand idle.
    assert planned("mixtral", intermediate_size=24, num_local_experts=16) == pytest.approx(flops, rel=0.05)


def test_a_model_whose_sizes_depend_on_values_is_not_guessed_at(tmp_path):
    name = write(tmp_path, result="self.head(x if tokens.sum() > 3 else -x)")
    with pytest.raises(InputError, match="cannot be sized"):
        plan(load_recipe("tiny", {"model.factory": name}))

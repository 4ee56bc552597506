"""The contract of a factory, building without weights, and sizing by tracing."""

import json
import logging
import random
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.api import InputError, load_recipe, plan
from launcher.checkpoint.manifest import TOKENIZER
from launcher.core.commits import Commits
from launcher.core.slices import WEIGHT, Slice
from launcher.engines.fsdp import FrozenModel
from launcher.model.external import skeleton
from launcher.model.external.factory import factory_model
from launcher.model.external.hugging_face import hf_model, pretrained
from launcher.model.parts import logits_of
from launcher.model.spec import DecoderSpec
from launcher.pretrained.source import ModelSource, choose_model
from launcher.recipe.hf_config import read_config, shape_from_config
from tests.support.external import CONFIGS, save_model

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


def examined(name, dtype=torch.float32, **options):
    model = factory_model(name, options, vocab=50, seq_len=16)
    model.tensors()
    adapter = model.adapted()
    FrozenModel(adapter.parts, skeleton.ConstructorWeights(model.construct, 0), dtype, torch.device("cpu"))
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


def test_in_16_bits_a_faint_leak_is_warned_of_and_a_buffer_in_fp32_is_explained(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("launcher"), "propagate", True)
    examined(write(tmp_path), torch.bfloat16)
    assert "causal" not in caplog.text
    # Logits that are cast to fp32 are no more exact for it.
    examined(write(tmp_path, result="self.head(x + x.mean(1, keepdim=True) / 50).float()"), torch.bfloat16)
    assert "may not be causal" in caplog.text
    name = write(tmp_path, "self.register_buffer('table', torch.ones(8))", result="self.head(x + self.table)")
    with pytest.raises(InputError, match=r"mixes types or devices.*table\.to\(x\)"):
        examined(name, torch.bfloat16)


def test_a_layer_outside_the_blocks_must_run_in_every_pass_if_there_are_other_ranks(tmp_path, monkeypatch):
    name = write(
        tmp_path, "self.extra = nn.Linear(8, 8)", result="self.head(self.extra(x) if tokens[0, 0] else x)"
    )
    module = examined(name).parts.module.train()

    def step(token):
        module(torch.full((1, 4), token), lambda hidden, _: hidden.sum(), torch.ones(()))

    step(0), step(1)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 2)
    step(0)
    with pytest.raises(InputError, match="runs extra in only some passes"):
        step(1)


def test_a_factory_is_read_again_when_it_has_changed_and_finds_the_files_beside_it(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "sizes_beside_the_net.py").write_text("WIDTH = 3")
    more = "from sizes_beside_the_net import WIDTH; self.gain = nn.Parameter(torch.ones(WIDTH))"
    counts = [
        factory_model(write(tmp_path, each), {}, vocab=50, seq_len=16).parameter_count for each in ("", more)
    ]
    assert counts == [800, 803]


def test_weights_from_numpy_and_random_are_the_same_on_every_rank():
    def construct():
        return nn.ParameterList([torch.tensor([np.random.rand(), random.random()])])

    def first_weights(seed):
        skeleton.ConstructorWeights(construct, seed).fill(Slice("0", WEIGHT, (0,), data := torch.empty(2)))
        return data

    assert torch.equal(first_weights(1), first_weights(1)) and (first_weights(1) != first_weights(2)).all()


def test_weights_from_an_unseeded_generator_are_refused():
    def fill(generator):
        weights = skeleton.ConstructorWeights(
            lambda: nn.ParameterList([torch.tensor(generator.random(2))]), 0, twice=True
        )
        weights.fill(Slice("0", WEIGHT, (0,), torch.empty(2)))

    fill(np.random)
    with pytest.raises(InputError, match="ranks would start from different weights"):
        fill(np.random.default_rng())


def test_a_model_that_follows_a_run_takes_its_vocabulary_unless_it_names_another(tmp_path):
    def vocab(source, **more):
        trained = load_recipe("tiny", source | {"model.vocab": 272}).recipe
        recipe = load_recipe("tiny", source | more).recipe
        return choose_model(
            recipe, SimpleNamespace(recipe=trained, folder=tmp_path), None, None, 257, Commits()
        ).vocab

    assert vocab({"model.factory": write(tmp_path)}) == 272
    save_model(tmp_path / "gpt2", "gpt2")
    save_model(tmp_path / TOKENIZER, "gpt2", vocab_size=272)
    source = {"model.hf": str(tmp_path / "gpt2")}
    assert (vocab(source), vocab(source, **{"model.vocab": 320})) == (272, 320)


def test_a_teacher_keeps_its_sliding_window_and_a_quantised_one_is_refused(tmp_path):
    model, tokens = save_model(tmp_path, "mistral").eval(), torch.arange(16)[None]
    origin = ModelSource.open("distill.teacher", str(tmp_path))
    with origin.weights(model_spec := origin.model_spec(())) as weights:
        teacher = FrozenModel(
            model_spec.build(torch.device("cpu"), "fp32"), weights, torch.float32, torch.device("cpu")
        )
    torch.testing.assert_close(teacher(tokens, logits_of), model(tokens).logits)

    config = read_config(str(tmp_path)) | {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="unquantised release"):
        origin.model_spec(())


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
    module = examined(write(tmp_path, result=result)).parts.module.train()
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


@pytest.mark.parametrize("pad_id", [5, 32000])
def test_the_embedding_of_the_padding_id_starts_and_learns_like_any_other(tmp_path, pad_id):
    config = CONFIGS["llama"] | {"model_type": "phi3"}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pad_token_id": pad_id}))
    ours = hf_model(str(tmp_path), {}, key="model.hf", trusted=False).construct
    embeddings = []
    for construct in (
        ours,
        lambda: AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, pad_token_id=None)),
    ):
        torch.manual_seed(0)
        model, tokens = construct(), torch.tensor([[5, 6, 5, 7]])
        model(tokens, labels=tokens).loss.backward()
        embeddings.append(model.get_input_embeddings().weight)
    assert torch.equal(*embeddings) and torch.equal(*(each.grad for each in embeddings))
    assert embeddings[0].grad[5].all()


@pytest.mark.parametrize("differs", [False, True])
def test_a_head_that_the_config_ties_is_refused_if_the_weights_hold_another(tmp_path, differs):
    model = save_model(tmp_path, "llama")
    model.lm_head.weight.data.copy_(model.model.embed_tokens.weight + (1 if differs else 0))
    model.save_pretrained(tmp_path)
    tied = hf_model(str(tmp_path), {"tie_word_embeddings": True}, key="model.hf", trusted=False)
    with pytest.raises(InputError, match="tie_word_embeddings") if differs else nullcontext():
        assert torch.equal(pretrained(tmp_path, tied).lm_head.weight, model.lm_head.weight)


@pytest.mark.parametrize("bias", [0.0, 0.5])
def test_a_llama_teacher_with_biases_is_the_built_in_decoder_only_if_that_is_exact(tmp_path, bias):
    model, tokens = save_model(tmp_path, "llama", attention_bias=True).eval(), torch.arange(16)[None]
    model.model.layers[0].self_attn.q_proj.bias.data.fill_(1)
    model.model.layers[1].self_attn.o_proj.bias.data[3] = bias
    model.save_pretrained(tmp_path)
    origin = ModelSource.open("distill.teacher", str(tmp_path))
    with origin.weights(model_spec := origin.model_spec(())) as weights:
        teacher = FrozenModel(
            model_spec.build(torch.device("cpu"), "fp32"), weights, torch.float32, torch.device("cpu")
        )
    assert bool(model_spec.shape) == (bias == 0)
    torch.testing.assert_close(teacher(tokens, logits_of), model(tokens).logits)
    if bias:
        refusal = pytest.raises(InputError, match=r"layers\.1\.self_attn\.o_proj\.bias.*model\.hf")
        with refusal, origin.weights(DecoderSpec(origin.decoder_shape())):
            pass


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
    first, second = (skeleton.ConstructorWeights(construct, seed=3) for _ in range(2))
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
    assert len(deeper.build(torch.device("cpu"), "fp32").blocks) == 5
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


def test_a_model_whose_sizes_depend_on_values_gets_only_a_rough_plan(tmp_path):
    name = write(tmp_path, result="self.head(x if tokens.sum() > 3 else -x)")
    assert plan(load_recipe("tiny", {"model.factory": name})).as_json()["rough"]

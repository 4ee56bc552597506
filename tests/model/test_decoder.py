import math

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.core.slices import WEIGHT, Slice, slices_of_range
from launcher.model.decoder import Decoder
from launcher.model.init import RandomWeights
from launcher.parallel.parallelize import recompute
from launcher.recipe.shape import ModelShape, resolve_shape
from tests.support.layouts import initial_weights, recipe_for
from tests.support.reference import reference_model

VARIANTS = {
    "llama": {},
    "untied, one kv head, wide heads": {"tie_embeddings": False, "kv_heads": 1, "head_dim": 16},
    "qwen2": {"qkv_bias": True, "kv_heads": 4},
    "qwen3": {"qk_norm": True},
    "linear rope": {"rope_scaling": {"type": "linear", "factor": 4}},
    "llama3 rope": {"head_dim": 32, "rope_scaling": {"type": "llama3", "factor": 8, "original_seq_len": 64}},
    "yarn rope": {"head_dim": 32, "rope_scaling": {"type": "yarn", "factor": 4, "original_seq_len": 512}},
}


def decoder(recipe, weights):
    model = Decoder(resolve_shape(recipe.model))
    assert [(name, p.shape) for name, p in model.named_parameters()] == [
        (n, w.shape) for n, w in weights.items()
    ]
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[name])
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_equal_those_of_transformers(variant):
    torch.manual_seed(0)
    recipe = recipe_for(model=VARIANTS[variant])
    weights = {name: w + 0.1 * torch.randn_like(w) for name, w in initial_weights(recipe).items()}
    tokens = torch.randint(257, (2, 100))
    expected = reference_model(recipe, weights)[0](tokens).logits
    torch.testing.assert_close(decoder(recipe, weights)(tokens), expected, atol=2e-5, rtol=0)


class Made(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.storages = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        if not function.is_view:
            for tensor in out if isinstance(out, tuple) else [out]:
                self.storages[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage().nbytes()
        return out


def hidden_states_kept_per_block(mode):
    def kept_bytes(layers):
        recipe = recipe_for(model={"layers": layers})
        model = decoder(recipe, initial_weights(recipe))
        recompute(list(model.layers), mode)
        with Made() as made:
            logits = model(torch.zeros(4, 256, dtype=torch.long))
        assert logits.requires_grad
        return sum(size for storage, size in made.storages.items() if not storage.expired())

    return (kept_bytes(6) - kept_bytes(2)) / 4 / (4 * 256 * 32 * 4)


def test_full_recomputation_keeps_one_hidden_state_per_block():
    assert hidden_states_kept_per_block("full") == pytest.approx(1, abs=0.1)


def test_selective_recomputation_keeps_attention_and_every_second_product():
    # The input, q, v, attention's output and its logsumexp, the gate, and the last product.
    assert hidden_states_kept_per_block("selective") == pytest.approx(
        1 + 1 + 0.5 + 1 + 1 / 8 + 50 / 32 + 1, abs=0.1
    )


def test_elementwise_recomputation_keeps_attention_and_every_product():
    # The input, q, k, v, attention's output and its logsumexp, o, the gate, up and down.
    assert hidden_states_kept_per_block("elementwise") == pytest.approx(
        1 + 1 + 0.5 + 0.5 + 1 + 1 / 8 + 1 + 2 * 50 / 32 + 1, abs=0.1
    )


def test_a_share_recomputes_that_share_of_the_blocks():
    none = hidden_states_kept_per_block("none")
    assert none > 10
    assert hidden_states_kept_per_block(0.5) == pytest.approx((none + 1) / 2, abs=0.1)


def test_recomputing_finds_the_device_of_a_block_that_is_called_by_keywords(monkeypatch):
    """Or dropout would draw another mask on a GPU, whose random state torch would not have kept."""
    block, x, seen = torch.nn.Dropout(0.5), torch.ones(100, requires_grad=True), []
    monkeypatch.setattr("torch.utils.checkpoint._infer_device_type", lambda *args: seen.extend(args) or "cpu")
    recompute([block], "full")
    out = block(input=x)
    out.sum().backward()
    assert torch.equal(x.grad, out) and any(each is x for each in seen)


WIDE = ModelShape(layers=8, hidden=300, heads=2, kv_heads=2, head_dim=150, ffn=500, vocab=1000)


def drawn(name, seed=0):
    data = torch.empty(WIDE.tensors()[name])
    RandomWeights(WIDE, seed, 0.02).fill(Slice(name, WEIGHT, (0, 0), data))
    return data


def test_random_weights_do_not_depend_on_the_cut():
    name, flat, columns = "embed_tokens.weight", torch.empty(300_000), torch.empty(1000, 7)
    random = RandomWeights(WIDE, 0, 0.02)
    for start, stop in [(0, 65_399), (65_399, 65_401), (65_401, 300_000)]:
        for piece in slices_of_range(name, WEIGHT, (1000, 300), start, flat[start:stop]):
            random.fill(piece)
    random.fill(Slice(name, WEIGHT, (0, 100), columns))
    assert torch.equal(flat.view(1000, 300), drawn(name))
    assert torch.equal(columns, drawn(name)[:, 100:107])


def test_random_weights_have_the_stated_spread_and_repeat_nowhere():
    assert drawn("embed_tokens.weight").std() == pytest.approx(0.02, rel=0.01)
    assert drawn("layers.3.mlp.down_proj.weight").std() == pytest.approx(0.02 / math.sqrt(16), rel=0.01)
    rows = torch.cat([drawn("embed_tokens.weight"), drawn("lm_head.weight"), drawn("lm_head.weight", seed=1)])
    assert len(rows.unique(dim=0)) == 3000

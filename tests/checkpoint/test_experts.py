"""Mixtures of experts enter from Hugging Face folders, and leave as the same files with the same logits."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

from launcher.checkpoint.hf_import import HubWeights
from launcher.core.errors import InputError
from launcher.core.slices import WEIGHT, Slice
from launcher.evaluate.sampling import CachedLogits
from launcher.model.decoder import Decoder
from launcher.recipe.hf_config import read_config, shape_from_config
from tests.support.commands import pretrain
from tests.support.runs import Runs

SIZES = {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {
    "num_key_value_heads": 2,
    "intermediate_size": 40,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
GLM = {"n_routed_experts": 6, "moe_intermediate_size": 16, "partial_rotary_factor": 1.0, "head_dim": 8}
FAMILIES = {
    "qwen": ("qwen3_moe", {"num_experts": 6, "moe_intermediate_size": 16, "mlp_only_layers": [0]}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 5, "tie_word_embeddings": True}),
    "glm": ("glm4_moe", GLM | {"n_shared_experts": 2, "use_qk_norm": True}),
    "glm-unshared": ("glm4_moe", GLM | {"n_shared_experts": 0, "first_k_dense_replace": 0}),
}
TOKENS = torch.randint(257, (2, 12), generator=torch.Generator().manual_seed(0))
UNSET = [
    f"model.{key}=null"
    for key in ("layers", "hidden", "heads", "kv_heads", "ffn", "tie_embeddings", "rope_theta")
]
pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")


def save(name, folder, seed=0, **options):
    torch.manual_seed(seed)
    family, keys = FAMILIES[name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **keys)).eval()
    for key, tensor in model.state_dict().items():
        if "e_score" in key or key.endswith("mlp.gate.weight"):
            tensor.normal_(std=0.3)
    model.save_pretrained(folder, **options)
    return model


def load(folder):
    model, found = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(found.values()), found
    return model


@pytest.mark.parametrize("options", [{"max_shard_size": "40KB"}, {"save_original_format": False}])
@pytest.mark.parametrize("name", FAMILIES)
def test_an_import_gives_the_same_logits_from_slices_that_cut_through_experts(tmp_path, name, options):
    expected = save(name, tmp_path, **options)(TOKENS).logits
    shape = shape_from_config(read_config(str(tmp_path)), "it")
    weights, model = HubWeights(str(tmp_path), shape), Decoder(shape).eval()
    for key in shape.tensors():
        for number, rows in enumerate((whole := model.state_dict()[key]).split(23)):
            weights.fill(Slice(key, WEIGHT, (23 * number, *[0] * (whole.ndim - 1)), rows))
    torch.testing.assert_close(model(TOKENS), expected, atol=2e-5, rtol=0)
    cached = CachedLogits(model, torch.device("cpu"))
    for length in (10, 11, 12):
        torch.testing.assert_close(
            cached(TOKENS[:1, :length], None), expected[:1, length - 1], atol=2e-5, rtol=0
        )


def test_a_missing_expert_is_named(tmp_path):
    save("qwen", tmp_path)
    shape = shape_from_config(read_config(str(tmp_path)) | {"num_experts": 7, "num_local_experts": 7}, "it")
    with pytest.raises(InputError, match=r"missing: layers\.1\.mlp\.experts\.6\.down_proj"):
        HubWeights(str(tmp_path), shape)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_run_that_changes_nothing_exports_the_files_that_it_began_from(tmp_path, name):
    runs, model = Runs(tmp_path), save(name, tmp_path / "parent")
    frozen = ["optimizer.groups=[{match: '*', lr_scale: 0}]", *["model.moe.bias_rate=0"] * ("glm" in name)]
    runs.start(
        "run",
        *UNSET,
        f"model.init_from={tmp_path / 'parent'}",
        *frozen,
        "train.steps=1",
        "parallel.expert=2",
        ranks=2,
    )
    theirs, ours = (load_file(tmp_path / folder / "model.safetensors") for folder in ("parent", "run/final"))
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)
    assert torch.equal(load(tmp_path / "run/final")(TOKENS).logits, model(TOKENS).logits)


def test_an_average_in_bf16_keeps_the_routers_biases_in_fp32(tmp_path):
    first, second = (
        save("glm", tmp_path / str(seed), seed, save_original_format=not seed).state_dict() for seed in (1, 0)
    )
    pretrain(
        "average",
        tmp_path / "1",
        tmp_path / "0",
        "--out",
        tmp_path / "mean",
        "--dtype",
        "bf16",
        "--max-shard-size",
        "30KB",
    )
    for key, value in load(tmp_path / "mean").state_dict().items():
        mean = (first[key] + second[key]) / 2
        assert torch.equal(value, mean if "e_score" in key else mean.bfloat16().float()), key

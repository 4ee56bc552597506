"""A real Hugging Face model goes in, trains, and comes out."""

import numpy as np
import pytest
import torch

from launcher.model.decoder import Decoder
from launcher.recipe.load import load_recipe
from launcher.recipe.shape import resolve_shape

pytestmark = [pytest.mark.slow, pytest.mark.hub]

SMOL = "HuggingFaceTB/SmolLM2-135M"
TEXT = "The capital of France is Paris. The capital of Italy is Rome. The capital of Spain is Madrid. " * 2


@pytest.mark.extended
def test_smollm2_goes_in_trains_and_comes_out_with_matching_logits(runs):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    ids = AutoTokenizer.from_pretrained(SMOL)(TEXT, return_tensors="pt").input_ids[:, :33]
    np.save(runs.folder / "tokens.npy", ids[0].numpy())
    model = ["model=null", f"model.init_from={SMOL}", "parallel.engine=deepspeed", "data.validation=0"]
    train = ["train.steps=3", "train.global_batch=2", "train.micro_batch=1", "optimizer.lr=1e-4"]
    runs.start("run", *model, *train, ranks=2)

    samples = ids[0].unfold(0, 17, 16).contiguous()
    original = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    first, *_, last = runs.curve("run")
    assert first == pytest.approx(original(samples, labels=samples).loss.item(), abs=1e-4)
    assert last < first - 0.5

    ours = Decoder(resolve_shape(load_recipe(runs.folder / "run/recipe.yaml").recipe.model))
    state = runs.saved("run")[1]
    for name, parameter in ours.named_parameters():
        parameter.data.copy_(state[name, "weight"])
    final = runs.folder / "run/final"
    assert torch.equal(AutoTokenizer.from_pretrained(final)(TEXT, return_tensors="pt").input_ids[:, :33], ids)
    logits = AutoModelForCausalLM.from_pretrained(final)(ids).logits
    torch.testing.assert_close(logits, ours(ids), atol=1e-3, rtol=0)
    assert (logits - original(ids).logits).abs().max() > 0.1

"""Keys that the other tests leave at their defaults."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from launcher.cli.request import Request
from launcher.cli.run import checked_submission
from launcher.data.tokenizer import load_tokenizer
from launcher.evaluate.evaluator import Evaluator
from launcher.model.decoder import Decoder
from launcher.model.loss import next_token
from launcher.parallel.mesh import DistributedContext
from launcher.recipe.sections import Eval
from launcher.recipe.shape import resolve_shape
from tests.support.layouts import initial_weights, recipe_for
from tests.support.reference import reference_model

LLAMA3, YARN = ({"type": kind, "factor": 8, "original_seq_len": 256} for kind in ("llama3", "yarn"))


def decoder(recipe):
    model = Decoder(resolve_shape(recipe.model))
    model.load_state_dict(initial_weights(recipe), strict=False)
    return model


@pytest.mark.parametrize(
    ("usual", "changed"),
    [
        ({}, {"norm_eps": 1e-2}),
        *(
            ({"rope_scaling": scaling}, {"rope_scaling": scaling | {key: value}})
            for scaling, key, value in [
                (LLAMA3, "low_freq_factor", 3),
                (LLAMA3, "high_freq_factor", 32),
                (YARN, "beta_fast", 4),
                (YARN, "beta_slow", 8),
                (YARN, "attention_factor", 2),
            ]
        ),
    ],
)
def test_a_model_key_changes_the_logits_as_it_does_in_transformers(usual, changed):
    before, after = (recipe_for(model={"head_dim": 32, **keys}) for keys in (usual, changed))
    tokens = torch.arange(100)[None]
    logits = decoder(after)(tokens)
    expected = reference_model(after, initial_weights(after))[0](tokens).logits
    torch.testing.assert_close(logits, expected, atol=2e-5, rtol=0)
    assert (logits - decoder(before)(tokens)).abs().max() > 1e-2


@pytest.mark.parametrize("samples", [0, 1, 3])
def test_an_evaluation_writes_as_many_texts_of_as_many_tokens_as_asked(samples):
    recipe, passes = recipe_for(), []
    model = decoder(recipe)
    model.register_forward_hook(lambda *_: passes.append(None))
    world = DistributedContext.alone(torch.device("cpu"))
    evaluator = Evaluator(
        lambda: nullcontext(model),
        next_token(recipe.train, None, compiled=False),
        world,
        1,
        load_tokenizer("bytes"),
    )
    rows = [np.full(17, ord(letter)) for letter in "abcd"]
    written = evaluator.samples(Eval(samples=samples, sample_tokens=5), {"": rows}, context=32)
    assert [each["prompt"] for each in written] == [16 * letter for letter in "abc"[:samples]]
    assert len(passes) == (5 if samples else 0)


def test_a_quality_of_service_and_a_constraint_reach_sbatch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    request = Request("tiny", ("slurm={qos: long, constraint: h100}",), None, False, False)
    assert {"--qos=long", "--constraint=h100"} <= set(checked_submission(request).train_command(after=None))

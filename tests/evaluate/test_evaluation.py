import math

import numpy as np
import pytest
import torch

from launcher.data.tokenizer import load_tokenizer
from tests.support.layouts import (
    STAGES,
    initial_weights,
    own_world,
    recipe_for,
    scores,
    take_step,
    trainer_for,
)
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow


def evaluate_then_train(recipes, samples):
    results = []
    with own_world() as world:
        for recipe in recipes:
            trainer = trainer_for(recipe, world)
            losses = [scores(trainer, samples[:count], load_tokenizer("bytes")) for count in (1, 7)]
            steps = [take_step(trainer, recipe, 0)]
            scores(trainer, samples)
            results.append((losses, [*steps, take_step(trainer, recipe, 1)]))
    return results


def test_uneven_validation_counts_each_token_once_and_does_not_disturb_training():
    from tests.support.reference import reference_curve, reference_model

    recipes = [recipe_for(*stage, train={"micro_batch": 2, "steps": 2}) for stage in STAGES]
    model, _ = reference_model(recipes[0], initial_weights(recipes[0]))
    tokens = torch.from_numpy(np.random.default_rng(0).zipf(1.3, (7, 17)) % 128)
    tokens[2, 5:9] = torch.tensor([*"€".encode(), 256])
    # So that some of the model's guesses are right.
    guesses = model(tokens[:, :-1]).logits[:, -1].argmax(1)
    tokens[:, -1] = guesses.where(guesses < 128, tokens[:, -1])
    expected = []
    for count, text_bytes in ((1, 16), (7, 7 * 16 - 1)):
        output = model(tokens[:count], labels=tokens[:count])
        loss, right = output.loss.item(), output.logits[:, :-1].argmax(2) == tokens[:count, 1:]
        assert count == 1 or right.any()
        expected.append(
            {
                "eval_loss": loss,
                "eval_perplexity": math.exp(loss),
                "eval_bits_per_byte": loss * 16 * count / math.log(2) / text_bytes,
                "eval_accuracy": right.float().mean().item(),
            }
        )
    curve = reference_curve(recipes[0])

    for on_rank in on_ranks(3, evaluate_then_train, recipes, list(tokens.numpy())):
        for losses, steps in on_rank:
            assert losses == [pytest.approx(each, rel=1e-5) for each in expected]
            assert [step.loss for step in steps] == pytest.approx(curve.losses, abs=1e-5)
            assert [step.grad_norm for step in steps] == pytest.approx(curve.norms, rel=1e-5)

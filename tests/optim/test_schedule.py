import pytest
import torch

from launcher.core.position import Position
from launcher.optim.schedule import Schedule
from launcher.recipe.sections import Schedule as ScheduleKeys
from tests.support.layouts import recipe_for


def rates(name, steps=20, **settings):
    recipe = recipe_for(train={"steps": steps}, optimizer={"lr": 1.0})
    recipe = recipe.model_copy(update={"schedule": ScheduleKeys(name=name, **{"warmup_steps": 4} | settings)})
    schedule = Schedule.of(recipe, Position(), steps)
    return [schedule.lr(step * 18 * 16) for step in range(1, steps + 1)]


@pytest.mark.parametrize("name", ["cosine", "linear", "wsd", "one_cycle", "constant"])
def test_every_schedule_warms_up_linearly_from_the_first_step(name):
    assert rates(name)[:4] == [0.25, 0.5, 0.75, 1.0]
    assert rates(name, steps=3) == [0.25, 0.5, 0.75]
    assert 0.9 < rates(name, warmup_steps=0)[0] <= 1


def test_cosine_follows_torchs_down_to_a_tenth():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16, eta_min=0.1), []
    for _ in range(16):
        optimizer.step()
        cosine.step()
        expected += cosine.get_last_lr()
    assert rates("cosine")[4:] == pytest.approx(expected)


def test_linear_wsd_one_cycle_and_constant():
    assert rates("linear", steps=8, min_lr=0.2)[4:] == pytest.approx([0.8, 0.6, 0.4, 0.2])
    assert rates("wsd", steps=8, min_lr=0, decay_share=0.25)[4:] == pytest.approx([1, 1, 0.5, 0])
    assert rates("one_cycle", steps=8, min_lr=0.2, decay_share=0.25)[4:] == pytest.approx(
        [0.6, 0.2, 0.101, 0.002]
    )
    assert rates("constant")[4:] == [1] * 16

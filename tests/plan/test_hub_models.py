"""Planning the shipped recipes that name a hub model."""

import json

import pytest

from launcher import api
from launcher.core.errors import InputError
from launcher.plan.subject import shape_of
from launcher.recipe.load import load_recipe
from launcher.train.spec import read_spec
from tests.support.hub import serving, use_hub
from tests.support.hub_configs import HUB_CONFIGS


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with serving() as hub:
        use_hub(hub.url, tmp_path / "hf", patch=monkeypatch)
        yield hub


@pytest.mark.parametrize("name", ["8b-128k", "draft", "tiny-draft"])
def test_a_plan_needs_no_hub_but_training_does(hub, name):
    assert api.plan(name, gpu="H100-SXM", gpus=32 if name == "8b-128k" else 1).as_json()["parameters"]
    assert not hub.requests
    with pytest.raises(InputError, match="nor a model on the hub"):
        read_spec(load_recipe(name).recipe, allow_change=False)


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("Qwen/Qwen3-8B-Base", pytest.approx(8.2e9, abs=0.05e9)),
        ("Qwen/Qwen2.5-Coder-7B-Instruct", pytest.approx(7.61e9, abs=0.01e9)),
        ("HuggingFaceTB/SmolLM2-135M", 134_515_008),
    ],
)
def test_a_shipped_config_has_the_models_published_size(hub, name, published):
    recipe = load_recipe("8b-128k", [f"model.init_from={name}", "parallel.context=1"]).recipe
    assert shape_of(recipe).parameter_count == published


def test_a_revision_or_a_cached_config_comes_before_the_shipped_one(hub):
    name = "Qwen/Qwen3-8B-Base"
    config = json.dumps(HUB_CONFIGS[name] | {"num_hidden_layers": 2}).encode()
    hub.push(name, {"config.json": config})
    assert shape_of(load_recipe("8b-128k").recipe).layers == 36
    assert shape_of(load_recipe("8b-128k", ["model.revision=main"]).recipe).layers == 2
    assert shape_of(load_recipe("8b-128k").recipe).layers == 2

"""Checkpoints of a tiny decoder, for exporting."""

from launcher.data.tokenizer import load_tokenizer
from launcher.recipe.sections import Model
from launcher.recipe.shape import resolve_shape
from tests.checkpoint.states import ranges, run_state, save_as_ranks, values

MODEL = {
    "layers": 2,
    "hidden": 8,
    "heads": 2,
    "ffn": 12,
    "vocab": 257,
    "tie_embeddings": True,
    "rope_theta": 500_000,
}
TENSORS = resolve_shape(Model(**MODEL)).tensors()


def save_model(run, state=None, model=MODEL, step=1, precision="bf16"):
    """As three ranks of ZeRO-3 would."""
    state = state or values(step, TENSORS)
    tensors = {name: tuple(data.shape) for (name, _), data in state.items()}
    recipe = {"model": model, "data": {"seq_len": 64}, "train": {"precision": precision}}
    slices = [ranges(state, rank, 3) for rank in range(3)]
    tokenizer = load_tokenizer("bytes").files()
    return save_as_ranks(run, run_state(step, recipe=recipe), slices, tensors, extra_files=tokenizer)

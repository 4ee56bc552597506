"""Rotary position embeddings, with the scalings that Llama-family checkpoints use."""

import math

import torch
from torch import Tensor

from launcher.recipe.schema import RopeScaling
from launcher.recipe.shape import ModelShape


def rotations(shape: ModelShape, seq_len: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Cosines and sines, each [seq_len, 1, head_dim / 2], in fp32.

    They are computed for each forward pass, which costs next to nothing. A buffer could be cast to 16
    bits with the model, or left unfilled when the model leaves the meta device.
    """
    exponents = torch.arange(0, shape.head_dim, 2, dtype=torch.float32, device=device) / shape.head_dim
    frequencies, gain = 1.0 / shape.rope_theta**exponents, 1.0
    if scaling := shape.rope_scaling:
        kept = _kept_share(scaling, frequencies, shape.rope_theta)
        frequencies = frequencies * kept + frequencies / scaling.factor * (1 - kept)
        gain = _gain(scaling)
    positions = torch.arange(seq_len, dtype=torch.float32, device=device)
    angles = positions[:, None, None] * frequencies
    return angles.cos() * gain, angles.sin() * gain


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate [batch, seq, heads, head_dim] in fp32, pairing each feature with the one half a head away."""
    first, second = x.chunk(2, dim=-1)
    halves = first * cos - second * sin, second * cos + first * sin
    # Cast first: `elementwise` recomputation keeps what `cat` returns.
    return torch.cat([half.to(x.dtype) for half in halves], dim=-1)


def _kept_share(scaling: RopeScaling, frequencies: Tensor, theta: float) -> Tensor:
    """For each frequency: 1 where it stays as trained, 0 where it is slowed by the whole factor."""
    if scaling.type == "linear":
        return torch.zeros_like(frequencies)
    context = scaling.original_seq_len
    assert context is not None, "the schema requires it for llama3 and yarn"
    if scaling.type == "llama3":
        turns = context * frequencies / (2 * math.pi)
        band = scaling.high_freq_factor - scaling.low_freq_factor
        return ((turns - scaling.low_freq_factor) / band).clamp(0, 1)

    pairs = len(frequencies)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(context / (times * 2 * math.pi)) / math.log(theta)

    first = max(math.floor(pair_that_turns(scaling.beta_fast)), 0)
    last = min(math.ceil(pair_that_turns(scaling.beta_slow)), 2 * pairs - 1)
    index = torch.arange(pairs, dtype=torch.float32, device=frequencies.device)
    return 1 - ((index - first) / (last - first or 0.001)).clamp(0, 1)


def _gain(scaling: RopeScaling) -> float:
    """YaRN's attention temperature."""
    if scaling.type != "yarn":
        return 1.0
    if scaling.attention_factor is not None:
        return scaling.attention_factor
    return 1 + 0.1 * math.log(max(scaling.factor, 1))

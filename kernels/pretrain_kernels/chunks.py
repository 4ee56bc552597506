"""Chunk sizes of the fused loss. Imports no torch, so that the planner can use it."""

# A CPU is fastest with small chunks; a GPU needs large ones to keep its matrix units busy.
_MAX_TOKENS = {"cpu": 256, "cuda": 4096}
_EAGER_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 25}
_GPU_TILE_ROWS = 128


def padded_vocab(vocab: int) -> int:
    """Return the logits' padded width. cuBLAS's fast kernels need rows of a multiple of 16 bytes."""
    return vocab if vocab % 8 == 0 else _round_up(vocab, 64)


def distillation_rows(vocab: int, device_type: str) -> int:
    """Return how many rows the eager loss takes at once.

    Few rows keep the fp32 temporaries small, and on a CPU in its cache.
    """
    return -(-_EAGER_ELEMENTS.get(device_type, _EAGER_ELEMENTS["cuda"]) // vocab)


def chunk_tokens(tokens: int, device_type: str) -> int:
    """Return the size of the fewest, most nearly equal chunks that the device's limit allows."""
    chunks = max(1, -(-tokens // _MAX_TOKENS.get(device_type, _MAX_TOKENS["cuda"])))
    even = max(1, -(-tokens // chunks))
    # Only the last chunk then leaves a matmul tile partly empty.
    return even if chunks == 1 or device_type == "cpu" else _round_up(even, _GPU_TILE_ROWS)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

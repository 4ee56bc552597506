"""How the fused loss cuts a batch. Imports no torch, so that a planner can ask."""

# A CPU is fastest with small chunks; a GPU needs large ones to keep its matrix units busy.
_MOST_TOKENS = {"cpu": 256, "cuda": 4096}
_EAGER_ELEMENTS = {"cpu": 1 << 19, "cuda": 1 << 25}
_GPU_TILE_ROWS = 128


def padded_vocab(vocab: int) -> int:
    """The width of a chunk of logits. cuBLAS's fast kernels need each row to be a multiple of 16 bytes."""
    return vocab if vocab % 8 == 0 else _round_up(vocab, 64)


def distillation_rows(vocab: int, device_type: str) -> int:
    """Op by op, a few rows at a time keep the fp32 temporaries small, and on a CPU in its cache."""
    return -(-_EAGER_ELEMENTS.get(device_type, _EAGER_ELEMENTS["cuda"]) // vocab)


def chunk_tokens(tokens: int, device_type: str) -> int:
    """The size of the fewest, most nearly equal chunks that the device's limit allows."""
    chunks = max(1, -(-tokens // _MOST_TOKENS.get(device_type, _MOST_TOKENS["cuda"])))
    even = max(1, -(-tokens // chunks))
    # Only the last chunk then leaves a tile of its products part empty.
    return even if chunks == 1 or device_type == "cpu" else _round_up(even, _GPU_TILE_ROWS)


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

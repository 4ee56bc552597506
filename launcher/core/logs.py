"""Send rank 0's log messages to standard error, and each rank's to its own file."""

import logging
import sys
from contextlib import suppress
from pathlib import Path

from launcher.core.redaction import redact
from launcher.core.stand_ins import with_urls

_ours = logging.getLogger("launcher")


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redact(with_urls(super().format(record)))


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        with suppress(OSError):  # A closed terminal or pipe must not end a run.
            # Looked up each time, because the progress bar replaces the stream to print above itself.
            print(prefix + self.format(record), file=sys.stderr, flush=True)


def log_to_console(rank: int = 0) -> None:
    handler = _StandardError(logging.INFO if rank == 0 else logging.ERROR)
    handler.setFormatter(_Redacting())
    _ours.handlers, _ours.propagate = [handler], False
    _ours.setLevel(logging.DEBUG)
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(_is_not_from_importing_torchao)


def _is_not_from_importing_torchao(record: logging.LogRecord) -> bool:
    """Drop torchao's import warnings. transformers imports it, and fp8 needs none of its compiled kernels."""
    message = record.getMessage()
    if record.name == "torchao":
        return not message.startswith(("Failed to load", "Skipping import of cpp extensions"))
    return "Calling register_constant() on Enum subclasses" not in message


def log_to_file(run: Path, rank: int) -> None:
    (run / "logs").mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(run / "logs" / f"rank-{rank:05d}.log", encoding="utf-8")
    handler.setFormatter(_Redacting("%(asctime)s %(levelname)s %(message)s"))
    _ours.addHandler(handler)

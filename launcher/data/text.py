"""What preparing needs from a source of text, local or on the hub."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from launcher.data.documents import Item
from launcher.data.opening import Span

MOST_PARTS = 4096


@dataclass(frozen=True)
class Part:
    """Consecutive documents of a source: what one process tokenises into one file."""

    extent: object
    """JSON that tells this part from one of the same source that was cut otherwise."""
    text_bytes: int | None
    """An estimate, if there is one."""
    items: Callable[[], Iterator[Item]]
    spans: Sequence[Span] = ()
    """Where it lies in local files."""


class Text(Protocol):
    def identity(self) -> object:
        """JSON that names the content, found without the network."""

    def parts(self) -> list[Part]:
        """The whole source in order. The cuts depend on its content alone."""

    def check_unchanged(self) -> None:
        """Raise if the content is no longer what `identity` named."""

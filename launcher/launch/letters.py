"""Define all that nodes which start themselves say to each other.

Anybody on their network can write to the store. So a message holds numbers, enums and text for display, and
never a command, a path or an address: each node runs the command that it was given itself.
"""

import logging
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from launcher.launch.nodes import Ended, Heartbeat, Kill, StopRanks
from launcher.launch.relay import Signs
from launcher.monitor.metrics import plain

log = logging.getLogger(__name__)

MARK_FILE = "meeting"
"""In the supervisor's lock folder. It holds `Welcome.mark`."""
FAREWELL_S = 60.0
"""How long a node that will not train stays, to tell those that start later."""

_Text = Annotated[str, AfterValidator(lambda text: plain(text, keep="\n"))]


class Hello(BaseModel):
    type: Literal["hello"] = "hello"
    process: int
    """Random. It tells a node that connects again from a second one with its rank."""
    settings: dict[_Text, str]
    """A digest of each flag and recipe key, on which all nodes must agree."""


class Welcome(BaseModel):
    type: Literal["welcome"] = "welcome"
    mark: int | None
    """If the nodes must share the run's folder: the random number that node 0 has written there."""


class Ready(BaseModel):
    """No rank runs on the node: its answer to Welcome, and to Kill."""

    type: Literal["ready"] = "ready"


class Begin(BaseModel):
    """What a node needs of a Start."""

    type: Literal["begin"] = "begin"
    nodes: int = Field(ge=1)
    node_rank: int = Field(ge=1)
    port: int = Field(gt=0, lt=2**16)


class Leave(BaseModel):
    """A connection's last message."""

    type: Literal["leave"] = "leave"
    refusal: _Text | None = None
    """The bad input for which the node cannot take part."""


class ToHead(BaseModel):
    session: int = Field(ge=0, lt=2**63)
    node_rank: int = Field(ge=1)
    host: _Text
    message: Hello | Ready | Ended | StopRanks | Signs | Heartbeat | Leave = Field(discriminator="type")


class FromHead(BaseModel):
    message: Welcome | Begin | StopRanks | Kill | Signs | Heartbeat | Ended = Field(discriminator="type")
    """Ended says how the command ends."""


_Letter = TypeVar("_Letter", ToHead, FromHead)


def read_letter(kind: type[_Letter], content: bytes) -> _Letter | None:
    try:
        letter = kind.model_validate_json(content)
    except ValidationError:
        log.warning("Ignoring a message that no node of this version would send.")
        return None
    if isinstance(letter.message, Ended):
        letter.message.outcome.message = plain(letter.message.outcome.message, keep="\n")
    return letter

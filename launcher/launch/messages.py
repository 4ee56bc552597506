"""The messages between a supervisor and its nodes.

Anybody on the network of nodes that start themselves can write to their store. So what crosses it holds
numbers, enums and text for display, and never a command, a path or an address: each node runs the command
that it was given itself.
"""

import json
import logging
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from launcher.launch.policy import Outcome, Reason
from launcher.launch.stalls import RankStatus
from launcher.monitor.metrics import plain

log = logging.getLogger(__name__)

HEARTBEAT_S = 1.0
LINGER_S = 60.0
"""How long a node that will not train stays, to tell those that start later."""
NONCE_FILE = "nonce"
"""In the supervisor's lock folder. It holds `Welcome.nonce`."""


class Setup(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    type: Literal["setup"] = "setup"
    name: str
    env: dict[str, str] = Field(repr=False)
    """Variables to set. On a command line, every user of the node could read a token."""
    folder: bytes
    """The supervisor's working folder. srun's --chdir or a container would give the daemon another."""
    shared: bytes | None
    """A folder that the supervisor has made in the run's, or None if the nodes need not share that."""
    timeout_s: float | None
    """The daemon kills its ranks after this long without a message from the supervisor."""


class Start(BaseModel):
    type: Literal["start"] = "start"
    arguments: list[str]
    nodes: int
    node_rank: int
    slots: int
    head: str
    port: int
    peer: str
    """The address of another node, from which the daemon picks the network interface."""
    is_private: bool = False
    """Whether to listen on that interface alone. `head` is then an IP address."""


class StopRanks(BaseModel):
    """To a daemon: tell the ranks to stop. From a daemon: it has received a stop signal."""

    type: Literal["stop"] = "stop"
    reason: Reason


class Kill(BaseModel):
    type: Literal["kill"] = "kill"
    stacks: bool


class Heartbeat(BaseModel):
    type: Literal["beat"] = "beat"


class Idle(BaseModel):
    """No rank runs on the node: a daemon's first message, and its answer to Kill."""

    type: Literal["idle"] = "idle"
    port: int = 0
    """A port that was free a moment ago."""
    ssh_client: str = ""
    ssh_server: str = ""


class Ended(BaseModel):
    type: Literal["ended"] = "ended"
    outcome: Outcome


ToDaemon = Setup | Start | StopRanks | Kill | RankStatus | Heartbeat
FromDaemon = Idle | Ended | StopRanks | RankStatus | Heartbeat
TO_DAEMON: TypeAdapter[ToDaemon] = TypeAdapter(Annotated[ToDaemon, Field(discriminator="type")])
FROM_DAEMON: TypeAdapter[FromDaemon] = TypeAdapter(Annotated[FromDaemon, Field(discriminator="type")])


def encode(message: BaseModel) -> bytes:
    # pydantic's own JSON cannot hold a path or a variable that is not UTF-8.
    return json.dumps(message.model_dump(mode="json")).encode() + b"\n"


# The rest is for nodes that start themselves.

_Text = Annotated[str, AfterValidator(lambda text: plain(text, keep="\n"))]


class Hello(BaseModel):
    type: Literal["hello"] = "hello"
    process: int
    """Random. It tells a node that connects again from a second one with its rank."""
    settings: dict[_Text, str]
    """A digest of each flag and recipe key, on which all nodes must agree."""


class Welcome(BaseModel):
    type: Literal["welcome"] = "welcome"
    nonce: int | None
    """If the nodes must share the run's folder: the random number that node 0 has written there."""


class Ready(BaseModel):
    """An Idle without its addresses."""

    type: Literal["ready"] = "ready"


class RemoteStart(BaseModel):
    """A Start without its arguments and addresses."""

    type: Literal["remote_start"] = "remote_start"
    nodes: int = Field(ge=1)
    node_rank: int = Field(ge=1)
    port: int = Field(gt=0, lt=2**16)


class Leave(BaseModel):
    """A connection's last message."""

    type: Literal["leave"] = "leave"
    refusal: _Text | None = None
    """The bad input for which the node cannot take part."""


WorkerMessage = Hello | Ready | Ended | StopRanks | RankStatus | Heartbeat | Leave
HeadMessage = Welcome | RemoteStart | StopRanks | Kill | RankStatus | Heartbeat | Ended
"""Here, Ended says how the command ends."""


class ToHead(BaseModel):
    session: int = Field(ge=0, lt=2**63)
    node_rank: int = Field(ge=1)
    host: _Text
    message: WorkerMessage = Field(discriminator="type")

    @property
    def sender(self) -> str:
        return f"Node {self.node_rank} ({self.host})"


class FromHead(BaseModel):
    message: HeadMessage = Field(discriminator="type")


_Envelope = TypeVar("_Envelope", ToHead, FromHead)


def decode(kind: type[_Envelope], content: bytes) -> _Envelope | None:
    try:
        envelope = kind.model_validate_json(content)
    except ValidationError:
        log.warning("Ignoring a message that no node of this version would send.")
        return None
    if isinstance(envelope.message, Ended):
        envelope.message.outcome.message = plain(envelope.message.outcome.message, keep="\n")
    return envelope

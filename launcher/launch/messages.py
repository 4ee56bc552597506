"""What a supervisor and a node's keeper say to each other: JSON lines on the keeper's stdin and stdout.

A pipe, ssh and srun all carry these. They need no port, and their end tells each side that the other is gone.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from launcher.launch.outcomes import Outcome, Reason

BEAT_S = 1.0
Entry = Callable[[Sequence[str]], None]
"""What each rank runs, given the arguments of Start."""


class Setup(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    say: Literal["setup"] = "setup"
    name: str
    env: dict[str, str] = Field(repr=False)
    """Here and not on a command line, where every user of the node could read a token."""
    folder: bytes
    """The supervisor's working folder. srun's --chdir or a container would give the keeper another."""
    shared: bytes | None
    """A folder that the supervisor has made in the run's."""
    patience_s: float | None
    """After this long without a word from the supervisor, the keeper kills its ranks."""


class Start(BaseModel):
    say: Literal["start"] = "start"
    arguments: list[str]
    nodes: int
    node_rank: int
    slots: int
    head: str
    port: int
    peer: str
    """The address of some other node, which shows the interface to use."""


class Stop(BaseModel):
    """Downwards an order. Upwards, news of a signal that the keeper got."""

    say: Literal["stop"] = "stop"
    reason: Reason


class Kill(BaseModel):
    say: Literal["kill"] = "kill"
    stacks: bool


class Beat(BaseModel):
    say: Literal["beat"] = "beat"


class Idle(BaseModel):
    """No rank runs on the node: the first word of a keeper, and its answer to Kill."""

    say: Literal["idle"] = "idle"
    port: int
    """Free a moment ago."""
    ssh_client: str
    ssh_server: str
    """The two ends of the ssh connection, or empty."""


class Ended(BaseModel):
    say: Literal["ended"] = "ended"
    outcome: Outcome


Order = Setup | Start | Stop | Kill | Beat
News = Idle | Ended | Stop | Beat
ORDER: TypeAdapter[Order] = TypeAdapter(Annotated[Order, Field(discriminator="say")])
NEWS: TypeAdapter[News] = TypeAdapter(Annotated[News, Field(discriminator="say")])


def encode(message: Order | News) -> bytes:
    return message.model_dump_json().encode() + b"\n"

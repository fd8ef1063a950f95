"""What calls return."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any


@dataclass(frozen=True)
class Result:
    #: As a shell reports it.
    code: int
    #: "exited", "signaled", "timed_out" or "out_of_memory".
    reason: str
    stdout: str
    stderr: str
    #: Whether an earlier call with the same key had started the command.
    retried: bool
    #: Whether it ran earlier, and the sandbox has since gone back to a time before it ended.
    rolled_back: bool
    #: How many bytes of its output are no longer kept.
    lost_bytes: int


@dataclass(frozen=True)
class Checkpoint:
    version: int
    value: Any
    written_at: datetime


@dataclass(frozen=True)
class Recovery:
    """The last time that a sandbox lost its processes, or its host, although nobody had asked for that."""

    at: datetime
    reason: str
    detail: str | None
    #: The save that it came back from, and the instant which that shows.
    save: str | None
    saved_at: datetime | None
    memory_kept: bool
    #: The arguments of each command that was running then.
    commands: list[list[str]]


def parse_time(text: str) -> datetime:
    whole, _, fraction = text.removesuffix("Z").partition(".")
    return datetime.fromisoformat(f"{whole}.{fraction:0<6.6}+00:00")

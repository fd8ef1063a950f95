"""What the E2B SDK lacks for Hibernal: names, commands that never run twice, saves and checkpoints."""

from .client import Hibernal
from .errors import (
    CommandFailed,
    Conflict,
    HibernalError,
    NotFound,
    OutcomeUnknown,
    Unavailable,
    UnknownVersion,
)
from .records import Checkpoint, Recovery, Result
from .sandbox import Sandbox

__all__ = [
    "Checkpoint",
    "CommandFailed",
    "Conflict",
    "Hibernal",
    "HibernalError",
    "NotFound",
    "OutcomeUnknown",
    "Recovery",
    "Result",
    "Sandbox",
    "Unavailable",
    "UnknownVersion",
]

"""What calls raise."""

from typing import Any

from .records import Result


class HibernalError(Exception):
    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        #: As the API gives it.
        self.code = code


class NotFound(HibernalError):
    pass


class Conflict(HibernalError):
    """The key or name is used for something else, or the sandbox's state does not allow the call."""


class Unavailable(HibernalError):
    """The server or its store cannot be reached, or the sandbox was paused during the call."""


class OutcomeUnknown(HibernalError):
    """A command with this key may have run. Find out, and say so with `Sandbox.settle`."""


class UnknownVersion(HibernalError):
    """The checkpoint has a version that the reader did not name."""


class CommandFailed(HibernalError):
    def __init__(self, result: Result) -> None:
        super().__init__(
            f"the command ended with code {result.code}: {result.stderr[-500:]}", "command_failed"
        )
        self.result = result


KINDS: dict[str, type[HibernalError]] = {
    "not_found": NotFound,
    "sandbox_not_found": NotFound,
    "conflict": Conflict,
    "already_exists": Conflict,
    "unavailable": Unavailable,
    "interrupted": Unavailable,
    "outcome_unknown": OutcomeUnknown,
    "unknown_version": UnknownVersion,
}


def of_problem(problem: dict[str, Any]) -> HibernalError:
    return KINDS.get(problem["code"], HibernalError)(problem["detail"], problem["code"])

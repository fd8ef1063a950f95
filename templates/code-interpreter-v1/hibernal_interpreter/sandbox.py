"""The variables of the sandbox that the service is in now.

The service's own environment does not have them: its memory was copied from a template or by a fork.
"""

import json
import os
import subprocess
from asyncio import create_subprocess_exec
from pathlib import Path

from .errors import Refusal

_GUEST = os.environ.get("HIBERNAL_INTERPRETER_GUEST", "/dev/.hibernal/guest")
_STATUS = Path(os.environ.get("HIBERNAL_INTERPRETER_STATUS", "/dev/.hibernal/status.json"))


class Sandbox:
    def __init__(self) -> None:
        self._id: str | None = None
        self._variables: dict[str, str] = {}

    async def variables(self) -> dict[str, str]:
        try:
            current = json.loads(_STATUS.read_bytes())["id"]
            if current != self._id:
                self._variables, self._id = await _ask_guest(), current
        except (OSError, ValueError, KeyError, subprocess.CalledProcessError) as error:
            raise Refusal(f"cannot read the sandbox's variables: {error}") from error
        return self._variables


async def _ask_guest() -> dict[str, str]:
    guest = await create_subprocess_exec(_GUEST, "env", stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    output, _ = await guest.communicate()
    if guest.returncode:
        raise subprocess.CalledProcessError(guest.returncode, f"{_GUEST} env")
    return dict(json.loads(output))

"""The languages, and the command that starts each one's kernel."""

import shutil
import sys
from pathlib import Path

from .errors import Invalid

_KERNELS = Path(__file__).parent / "kernels"
_NODE = shutil.which("node") or "node"
_ALIASES = {"js": "javascript"}

# Each takes the path of a connection file. The paths are absolute, since a sandbox may set its own PATH.
COMMANDS = {
    "python": [sys.executable, "-P", "-m", "hibernal_interpreter.kernels.python"],
    "bash": [sys.executable, "-P", "-m", "hibernal_interpreter.kernels.bash"],
    # Without the flag, interrupting a timer's callback aborts Node.
    "javascript": [_NODE, "--no-force-async-hooks-checks", str(_KERNELS / "javascript/main.js")],
}

WARM_UP = "__import__('importlib').import_module('hibernal_interpreter.kernels.warm_up').run()"


def named(name: str | None) -> str:
    language = (name or "python").strip().lower()
    language = _ALIASES.get(language, language)
    if language not in COMMANDS:
        raise Invalid(f"this template has no kernel for {name!r}; use one of {', '.join(COMMANDS)}")
    return language

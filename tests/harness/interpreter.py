"""A process whose state shows whether its memory has survived."""

import json
from typing import Any

from . import until
from .server import Box

INTERPRETER = """
import json, os, socket, sys, time
for line in sys.stdin:
    try:
        try:
            _ = eval(line)
        except SyntaxError:
            _ = exec(line)
    except Exception as error:
        _ = type(error).__name__
    print(json.dumps(_), flush=True)
"""


class Python:
    """An interpreter in a sandbox that keeps its variables from one line to the next."""

    def __init__(self, box: Box, command: str = "") -> None:
        self.box = box
        self.command = command or box.spawn(
            'exec python -S -c "$CODE"', stdin=True, env={"CODE": INTERPRETER}
        )

    def within(self, box: Box) -> "Python":
        """The same interpreter in a copy of the sandbox."""
        return Python(box, self.command)

    def __call__(self, line: str) -> Any:
        self.box.call("POST", f"commands/{self.command}/input", content=b"")
        before = len(self.box.output(self.command).stdout)
        self.box.call("POST", f"commands/{self.command}/input", content=f"{line}\n".encode())

        def answer() -> bytes:
            text = self.box.output(self.command, offset=before).stdout
            return text if text.endswith(b"\n") else b""

        return json.loads(until(answer))

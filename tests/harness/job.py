"""What Hibernal is for, in short, for a server however it was installed."""

import os
from collections.abc import Callable
from unittest.mock import patch

from e2b import Sandbox

from .server import Box, Server


def main_job(server: Server, outage: Callable[[], object]) -> None:
    """By E2B's SDK: files and a process that waits for input have to outlast the outage."""
    with patch.dict(os.environ, server.env):
        sandbox = Sandbox.create(timeout=3600, request_timeout=600)
        sandbox.files.write("/workspace/app.py", "print(6 * 7)\n")
        waiting = sandbox.commands.run("read it; echo got $it", background=True, stdin=True, timeout=0)
        waiting.disconnect()
        outage()
        again = Sandbox.connect(sandbox.sandbox_id, request_timeout=600)
        handle = again.commands.connect(waiting.pid, timeout=600)
        again.commands.send_stdin(waiting.pid, "yes\n")
        found = handle.wait().stdout, again.commands.run("python3 /workspace/app.py", timeout=600).stdout
        info = Box(server, sandbox.sandbox_id).info()
        if (*found, info["boots"], info["recovery"]) != ("got yes\n", "42\n", 1, None):
            raise AssertionError((found, info))
        again.kill()

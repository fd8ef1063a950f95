"""The Python kernel: IPython, told which sandbox it is in."""

import asyncio
import os
import random
import signal
import ssl
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ipykernel.ipkernel import IPythonKernel

from . import formats
from .launch import launch


class PythonKernel(IPythonKernel):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._used = False
        formats.register(self.shell)

    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        if not self._used and not parent["content"].get("silent"):
            self._used = True
            _reseed()
        if variables := parent["metadata"].get("sandbox_env"):
            _enter_sandbox(variables)
        with _environment(parent["metadata"].get("cell_env", {})):
            await super().execute_request(stream, ident, parent)

    @contextmanager
    def _cancel_on_sigint(self, future: asyncio.Future[Any]) -> Iterator[None]:
        """For a cell that uses `await`. The inherited one wakes no idle loop and stops no busy cell."""

        def interrupt(*_: object) -> None:
            if asyncio.current_task() is future:
                raise KeyboardInterrupt
            future.get_loop().call_soon_threadsafe(future.cancel)

        previous = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)


def _reseed() -> None:
    """Every sandbox starts with the template's generators. After the first cell, they are the user's."""
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _enter_sandbox(variables: dict[str, str]) -> None:
    os.environ.update(variables)
    time.tzset()
    # OpenSSL notices a fork by the process id, which a copy keeps. Two copies must not make the same keys.
    ssl.RAND_add(os.urandom(48), 48)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    try:
        os.environ.update(variables)
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


if __name__ == "__main__":
    launch(PythonKernel)

"""One kernel process, and the Jupyter protocol towards it.

The managers of jupyter_client poll and exchange heartbeats, which would keep an idle sandbox awake.
This waits for the process instead.
"""

import asyncio
import os
import secrets
import signal
import subprocess
import tempfile
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import zmq
import zmq.asyncio
from jupyter_client.connect import write_connection_file
from jupyter_client.session import Session

from .errors import KernelDied

Message = dict[str, Any]

_START_SECONDS = 120
_INTERRUPTS = 4
_SECONDS_BETWEEN_INTERRUPTS = 2


@dataclass
class _Cell:
    id: str
    # None follows the last message.
    messages: asyncio.Queue[Message | None] = field(default_factory=asyncio.Queue)
    started: asyncio.Event = field(default_factory=asyncio.Event)
    ended: asyncio.Event = field(default_factory=asyncio.Event)
    wanted: bool = True
    complete: bool = False

    def end(self) -> None:
        self.messages.put_nowait(None)
        self.started.set()
        self.ended.set()


class Kernel:
    def __init__(self, process: asyncio.subprocess.Process, connection: dict[str, Any], key: bytes) -> None:
        self._process = process
        self._session = Session(key=key)
        self._shell = _connect(zmq.DEALER, connection["shell_port"])
        self._control = _connect(zmq.DEALER, connection["control_port"])
        self._iopub = _connect(zmq.SUB, connection["iopub_port"])
        self._iopub.subscribe(b"")
        self._heard = asyncio.Event()
        self._cell: _Cell | None = None
        self._interrupting: asyncio.Task[None] | None = None
        self._life = asyncio.create_task(self._live())
        self.fate: str | None = None
        """Why the kernel ended, once it has."""

    @classmethod
    async def start(cls, command: list[str], cwd: Path, variables: dict[str, str]) -> Self:
        key = secrets.token_hex().encode()
        with tempfile.TemporaryDirectory(prefix="kernel-") as directory:
            file, connection = write_connection_file(f"{directory}/connection.json", ip="127.0.0.1", key=key)
            try:
                process = await asyncio.create_subprocess_exec(
                    *command,
                    file,
                    cwd=cwd,
                    env=os.environ | variables,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    start_new_session=True,
                )
            except OSError as error:
                raise KernelDied(f"cannot start the kernel: {error}") from error
            kernel = cls(process, dict(connection), key)
            try:
                await kernel._greet()
            except BaseException:
                await kernel.stop("it did not start")
                raise
        return kernel

    async def execute(
        self, code: str, metadata: dict[str, Any], silent: bool = False
    ) -> AsyncGenerator[Message, None]:
        """Yields what the cell publishes. Closing or cancelling this early interrupts the cell."""
        content = {"code": code, "silent": silent, "allow_stdin": False, "stop_on_error": False}
        if self.fate is None:
            cell = self._cell = _Cell(self._send(self._shell, "execute_request", content, metadata))
            try:
                while message := await cell.messages.get():
                    yield message
            finally:
                if not cell.ended.is_set():
                    cell.wanted = False
                    self._interrupting = asyncio.create_task(self._interrupt(cell))
            if cell.complete:
                return
        raise KernelDied(f"the kernel ended because {self.fate}, and its variables are lost")

    async def settle(self, seconds: float) -> bool:
        """Waits for an interrupted cell to end, and says whether it has."""
        if self._interrupting is None:
            return True
        done, _ = await asyncio.wait([self._interrupting], timeout=seconds)
        return bool(done)

    async def stop(self, reason: str) -> None:
        if self.fate is None:
            self.fate = reason
            self._kill()
        await asyncio.shield(self._life)

    async def _greet(self) -> None:
        # What is published before the subscription arrives is lost, so ask until something is heard.
        for _ in range(_START_SECONDS * 20):
            if self.fate is not None:
                raise KernelDied(f"cannot start the kernel: {self.fate}")
            self._send(self._shell, "kernel_info_request", {})
            if await _within(0.05, self._heard):
                return
        raise KernelDied(f"cannot start the kernel: it did not answer within {_START_SECONDS} s")

    async def _interrupt(self, cell: _Cell) -> None:
        await cell.started.wait()
        for _ in range(_INTERRUPTS):
            if cell.ended.is_set():
                break
            self._send(self._control, "interrupt_request", {})
            # Without this wait, a late interrupt could hit the next cell.
            await self._control.recv_multipart()
            await _within(_SECONDS_BETWEEN_INTERRUPTS, cell.ended)
        await cell.ended.wait()

    async def _live(self) -> None:
        readers = [asyncio.create_task(self._read_iopub()), asyncio.create_task(self._discard_replies())]
        code = await self._process.wait()
        if self.fate is None:
            self.fate = _describe(code)
            self._kill()
        for reader in readers:
            reader.cancel()
        # This also cancels an interrupt that waits for its reply.
        for socket in (self._shell, self._control, self._iopub):
            socket.close(linger=0)
        if self._cell is not None:
            self._cell.end()

    async def _read_iopub(self) -> None:
        while True:
            _, frames = self._session.feed_identities(await self._iopub.recv_multipart())
            message = self._session.deserialize(frames)
            parent, cell = message["parent_header"].get("msg_id"), self._cell
            if parent is not None:
                self._heard.set()
            if cell is not None and cell.id == parent:
                if message["msg_type"] == "execute_input":
                    cell.started.set()
                if message["msg_type"] == "status" and message["content"]["execution_state"] == "idle":
                    self._cell, cell.complete = None, True
                    cell.end()
                elif cell.wanted:
                    cell.messages.put_nowait(message)
            # A receive that is ready does not yield, so a flood would starve the rest of the service.
            await asyncio.sleep(0)

    async def _discard_replies(self) -> None:
        while True:
            await self._shell.recv_multipart()

    def _send(
        self,
        socket: zmq.asyncio.Socket,
        kind: str,
        content: dict[str, Any],
        metadata: dict[str, Any] | None = None,
    ) -> str:
        message = self._session.msg(kind, content, metadata=metadata)
        socket.send_multipart(self._session.serialize(message))
        return str(message["msg_id"])

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)


def _connect(kind: int, port: int) -> zmq.asyncio.Socket:
    socket = zmq.asyncio.Context.instance().socket(kind)
    socket.setsockopt(zmq.RECONNECT_IVL, 10)
    # A publisher drops what a full subscriber does not take, even the message that ends a cell.
    socket.setsockopt(zmq.RCVHWM, 0)
    socket.connect(f"tcp://127.0.0.1:{port}")
    return socket


async def _within(seconds: float, event: asyncio.Event) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def _describe(code: int) -> str:
    if code == -signal.SIGKILL:
        return "it was killed, perhaps for lack of memory"
    if code < 0:
        return f"it got signal {-code} ({signal.strsignal(-code)})"
    return f"it exited with status {code}"

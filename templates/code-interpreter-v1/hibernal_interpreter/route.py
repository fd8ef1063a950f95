"""What the routes of both APIs share."""

import asyncio
import json
from contextlib import suppress
from types import TracebackType
from typing import Any

from tornado.iostream import StreamClosedError
from tornado.web import RequestHandler

from . import lines
from .contexts import Context, Contexts
from .errors import Invalid, Refusal

_KEEPALIVE_SECONDS = 3


class Route(RequestHandler):
    @property
    def contexts(self) -> Contexts:
        contexts: Contexts = self.settings["contexts"]
        return contexts

    def fields(self) -> dict[str, Any]:
        try:
            fields = json.loads(self.request.body or b"{}")
        except ValueError as error:
            raise Invalid(f"the body is not JSON: {error}") from error
        if not isinstance(fields, dict):
            raise Invalid("the body must be a JSON object")
        return fields

    def reply(self, value: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps(value))

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        _, error, _ = kwargs.get("exc_info", (None, None, None))
        self.set_status(error.status if isinstance(error, Refusal) else status_code)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(str(error).encode(errors="replace"))

    def log_exception(
        self, typ: type[BaseException] | None, value: BaseException | None, tb: TracebackType | None
    ) -> None:
        if not isinstance(value, Refusal):
            super().log_exception(typ, value, tb)


class Execution(Route):
    """Streams what a cell gives. The cell is interrupted if the client hangs up."""

    def initialize(self) -> None:
        self._running: asyncio.Task[None] | None = None
        # Tornado completes only the latest of two flushes that overlap.
        self._writing = asyncio.Lock()

    def encode(self, line: lines.Line) -> str:
        raise NotImplementedError

    async def execute(self, context: Context, code: str, env: dict[str, str]) -> bool:
        """False if it was interrupted."""
        self._running = asyncio.create_task(self._run(context, code, env))
        await self.send("")
        while not (await asyncio.wait([self._running], timeout=_KEEPALIVE_SECONDS))[0]:
            await self.emit({"type": "keepalive"})
        if not self._running.cancelled():
            self._running.result()
        return not self._running.cancelled()

    def interrupt(self) -> None:
        if self._running is not None:
            self._running.cancel()

    def on_connection_close(self) -> None:
        self.interrupt()

    async def _run(self, context: Context, code: str, env: dict[str, str]) -> None:
        try:
            await context.run(code, env, self.emit)
        except Refusal as error:
            await self.emit(lines.error(type(error).__name__, str(error)))

    async def emit(self, line: lines.Line) -> None:
        await self.send(self.encode(line))

    async def send(self, text: str) -> None:
        async with self._writing:
            self.write(text)
            with suppress(StreamClosedError):
                await self.flush()


def text_of(fields: dict[str, Any], name: str) -> str | None:
    value = fields.get(name)
    if value is None or (isinstance(value, str) and is_unicode(value)):
        return value
    raise Invalid(f"{name} must be a string of valid Unicode")


def is_unicode(text: str) -> bool:
    """JSON can carry half of a surrogate pair, which no kernel can."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True

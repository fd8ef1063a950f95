"""The HTTP routes."""

import asyncio
import json
from contextlib import suppress
from types import TracebackType
from typing import Any

from tornado.iostream import StreamClosedError
from tornado.web import Application, RequestHandler

from . import languages, lines
from .contexts import Context, Contexts
from .errors import Invalid, Refusal

_KEEPALIVE_SECONDS = 5


def application(contexts: Contexts, warm: asyncio.Event) -> Application:
    routes: list[Any] = [
        ("/health", _Health),
        ("/execute", _Execute),
        ("/contexts", _Contexts),
        ("/contexts/([^/]+)", _Remove),
        ("/contexts/([^/]+)/restart", _Restart),
    ]
    return Application(routes, contexts=contexts, warm=warm, log_function=lambda _: None)


class _Route(RequestHandler):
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


class _Health(_Route):
    async def get(self) -> None:
        await self.settings["warm"].wait()
        self.reply("OK")


class _Contexts(_Route):
    def get(self) -> None:
        self.reply([_describe(context) for context in self.contexts.all()])

    async def post(self) -> None:
        fields = self.fields()
        language = languages.named(_text(fields, "language"))
        self.reply(_describe(await self.contexts.create(language, _text(fields, "cwd"))))


class _Remove(_Route):
    async def delete(self, id: str) -> None:
        await self.contexts.remove(self.contexts.get(id))


class _Restart(_Route):
    async def post(self, id: str) -> None:
        await self.contexts.get(id).restart()


class _Execute(_Route):
    def initialize(self) -> None:
        self._running: asyncio.Task[None] | None = None
        # Tornado completes only the latest of two flushes that overlap.
        self._writing = asyncio.Lock()

    async def post(self) -> None:
        fields = self.fields()
        code, env = _text(fields, "code"), _variables(fields)
        if code is None:
            raise Invalid("code is missing")
        context = self._context(_text(fields, "context_id"), _text(fields, "language"))

        self.set_header("Content-Type", "application/x-ndjson")
        self._running = asyncio.create_task(self._run(context, code, env))
        await self._send("")
        while not (await asyncio.wait([self._running], timeout=_KEEPALIVE_SECONDS))[0]:
            await self._emit({"type": "keepalive"})
        if not self._running.cancelled():
            self._running.result()

    def on_connection_close(self) -> None:
        if self._running is not None:
            self._running.cancel()

    def _context(self, id: str | None, language: str | None) -> Context:
        if id and language:
            raise Invalid("give context_id or language, not both")
        return self.contexts.get(id) if id else self.contexts.default(languages.named(language))

    async def _run(self, context: Context, code: str, env: dict[str, str]) -> None:
        try:
            await context.run(code, env, self._emit)
        except Refusal as error:
            await self._emit(lines.error(type(error).__name__, str(error)))
        await self._emit({"type": "end_of_execution"})

    async def _emit(self, line: lines.Line) -> None:
        await self._send(json.dumps(line) + "\n")

    async def _send(self, text: str) -> None:
        async with self._writing:
            self.write(text)
            with suppress(StreamClosedError):
                await self.flush()


def _describe(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": context.language, "cwd": str(context.cwd)}


def _text(fields: dict[str, Any], name: str) -> str | None:
    value = fields.get(name)
    if value is None or (isinstance(value, str) and _is_unicode(value)):
        return value
    raise Invalid(f"{name} must be a string of valid Unicode")


def _variables(fields: dict[str, Any]) -> dict[str, str]:
    env = fields.get("env_vars") or {}
    if not isinstance(env, dict) or not all(isinstance(value, str) for value in env.values()):
        raise Invalid("env_vars must map names to strings")
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value or not _is_unicode(name + value):
            raise Invalid(f"env_vars: {name!r} or its value cannot be in an environment")
    return env


def _is_unicode(text: str) -> bool:
    """JSON can carry half of a surrogate pair, which no kernel can."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True

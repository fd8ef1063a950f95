"""The routes that OpenSandbox's SDKs call."""

import json
import time
from typing import Any

from . import languages, lines
from .contexts import Context
from .errors import Invalid, NotFound, Refusal
from .route import Execution, Route, text_of

PORT = 44771
# An execution is known by the id of its context.
_running: dict["_Code", str] = {}


def routes() -> list[Any]:
    return [
        ("/code", _Code),
        ("/code/context", _Create),
        ("/code/contexts", _Contexts),
        ("/code/contexts/([^/]+)", _Context),
    ]


class _Route(Route):
    def write_error(self, status_code: int, **kwargs: Any) -> None:
        _, error, _ = kwargs.get("exc_info", (None, None, None))
        self.set_status(status := error.status if isinstance(error, Refusal) else status_code)
        code = {400: "INVALID_REQUEST_BODY", 404: "CONTEXT_NOT_FOUND"}.get(status, "RUNTIME_ERROR")
        self.reply({"code": code, "message": str(error)})


class _Create(_Route):
    async def post(self) -> None:
        fields = self.fields()
        language = languages.named(text_of(fields, "language"))
        self.reply(_describe(await self.contexts.create(language, text_of(fields, "cwd"))))


class _Contexts(_Route):
    def get(self) -> None:
        self.reply([_describe(context) for context in self._chosen()])

    async def delete(self) -> None:
        if not self.get_argument("language", ""):
            raise Invalid("language is missing")
        for context in self._chosen():
            await self.contexts.remove(context)

    def _chosen(self) -> list[Context]:
        name = self.get_argument("language", "")
        return [it for it in self.contexts.all() if not name or it.language == languages.named(name)]


class _Context(_Route):
    def get(self, id: str) -> None:
        self.reply(_describe(self.contexts.get(id)))

    async def delete(self, id: str) -> None:
        await self.contexts.remove(self.contexts.get(id))


class _Code(_Route, Execution):
    async def post(self) -> None:
        fields = self.fields()
        code, wanted = text_of(fields, "code"), fields.get("context") or {}
        if not code or not isinstance(wanted, dict):
            raise Invalid("give code, and optionally an object as context")
        if id := text_of(wanted, "id"):
            context = self.contexts.get(id)
        else:
            context = self.contexts.default(languages.named(text_of(wanted, "language")))
        self.set_header("Content-Type", "text/event-stream")
        self._has_failed, began = False, time.monotonic()
        _running[self] = context.id
        try:
            self.write(_event("init", text=context.id))
            if not await self.execute(context, code, {}):
                await self.emit(lines.error("KeyboardInterrupt", "the execution was interrupted"))
        finally:
            del _running[self]
        if not self._has_failed:
            await self.send(
                _event("execution_complete", execution_time=int((time.monotonic() - began) * 1000))
            )

    def delete(self) -> None:
        id = self.get_argument("id", "")
        executions = [execution for execution, context in _running.items() if context == id]
        if not executions:
            raise NotFound(f"nothing runs in context {id}")
        for execution in executions:
            execution.interrupt()

    def encode(self, line: lines.Line) -> str:
        match line["type"]:
            case "stdout" | "stderr":
                return _event(line["type"], text=line["text"])
            case "number_of_executions":
                return _event("execution_count", execution_count=line["execution_count"])
            case "result":
                types = {mime: line[name] for mime, name in lines.FORMATS.items() if name in line}
                return _event("result", results=line.get("extra", {}) | types | {"text": line.get("text")})
            case "error":
                self._has_failed, traceback = True, line["traceback"].splitlines()
                return _event(
                    "error", error={"ename": line["name"], "evalue": line["value"], "traceback": traceback}
                )
        return _event("ping", text="pong")


def _event(kind: str, **fields: Any) -> str:
    return f"data: {json.dumps({'type': kind, 'timestamp': time.time_ns() // 1_000_000} | fields)}\n\n"


def _describe(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": context.language}

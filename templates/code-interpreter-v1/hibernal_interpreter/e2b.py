"""The routes that E2B's SDKs call."""

import json
from typing import Any

from . import languages, lines
from .contexts import Context
from .errors import Invalid
from .route import Execution, Route, is_unicode, text_of

PORT = 49999


def routes() -> list[Any]:
    return [
        ("/health", _Health),
        ("/execute", _Execute),
        ("/contexts", _Contexts),
        ("/contexts/([^/]+)", _Remove),
        ("/contexts/([^/]+)/restart", _Restart),
    ]


class _Health(Route):
    async def get(self) -> None:
        await self.settings["warm"].wait()
        self.reply("OK")


class _Contexts(Route):
    def get(self) -> None:
        self.reply([_describe(context) for context in self.contexts.all()])

    async def post(self) -> None:
        fields = self.fields()
        language = languages.named(text_of(fields, "language"))
        self.reply(_describe(await self.contexts.create(language, text_of(fields, "cwd"))))


class _Remove(Route):
    async def delete(self, id: str) -> None:
        await self.contexts.remove(self.contexts.get(id))


class _Restart(Route):
    async def post(self, id: str) -> None:
        await self.contexts.get(id).restart()


class _Execute(Execution):
    async def post(self) -> None:
        fields = self.fields()
        code, env = text_of(fields, "code"), _variables(fields)
        if code is None:
            raise Invalid("code is missing")
        context = self._context(text_of(fields, "context_id"), text_of(fields, "language"))
        self.set_header("Content-Type", "application/x-ndjson")
        if await self.execute(context, code, env):
            await self.emit({"type": "end_of_execution"})

    def encode(self, line: lines.Line) -> str:
        return json.dumps(line) + "\n"

    def _context(self, id: str | None, language: str | None) -> Context:
        if id and language:
            raise Invalid("give context_id or language, not both")
        return self.contexts.get(id) if id else self.contexts.default(languages.named(language))


def _describe(context: Context) -> dict[str, str]:
    return {"id": context.id, "language": context.language, "cwd": str(context.cwd)}


def _variables(fields: dict[str, Any]) -> dict[str, str]:
    env = fields.get("env_vars") or {}
    if not isinstance(env, dict) or not all(isinstance(value, str) for value in env.values()):
        raise Invalid("env_vars must map names to strings")
    for name, value in env.items():
        if not name or "=" in name or "\0" in name + value or not is_unicode(name + value):
            raise Invalid(f"env_vars: {name!r} or its value cannot be in an environment")
    return env

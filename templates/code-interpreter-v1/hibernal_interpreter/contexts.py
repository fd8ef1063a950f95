"""Contexts: each runs one cell at a time, and replaces its kernel when that ends."""

import asyncio
import os
import uuid
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from pathlib import Path

from . import languages, lines
from .client import Kernel
from .errors import Invalid, KernelDied, NotFound
from .sandbox import Sandbox

# How long a cell waits for one that ignores its interrupt, before the kernel is replaced.
_PATIENCE_SECONDS = 10


class Context:
    def __init__(self, language: str, cwd: Path, sandbox: Sandbox) -> None:
        self.id = str(uuid.uuid4())
        self.language = language
        self.cwd = cwd
        self._sandbox = sandbox
        self._turn = asyncio.Lock()
        self._kernel: Kernel | None = None
        # The sandbox's variables as the kernel knows them. Sending only changes keeps the user's own.
        self._applied: dict[str, str] = {}
        self._removed = False

    async def warm_up(self) -> None:
        """Runs while the template is built, so it leaves the sandbox's variables unread."""
        async with self._turn:
            self._kernel = await Kernel.start(languages.COMMANDS[self.language], self.cwd, {})
            async for message in self._kernel.execute(languages.WARM_UP, {}, silent=True):
                if message["msg_type"] == "error":
                    print("cannot warm the kernel up:", message["content"]["evalue"], flush=True)

    async def run(
        self, code: str, env: dict[str, str], emit: Callable[[lines.Line], Awaitable[None]]
    ) -> None:
        async with self._turn:
            if (previous := self._kernel) is not None:
                if not await previous.settle(_PATIENCE_SECONDS):
                    await previous.stop("a cell ignored its interrupt")
                if previous.fate is not None:
                    notice = f"The kernel ended because {previous.fate}. This runs in a new one.\n"
                    await emit(lines.output("stderr", notice))
            kernel = await self._live_kernel()
            variables = await self._sandbox.variables()
            changed = dict(variables.items() - self._applied.items())
            self._applied = variables
            try:
                async with aclosing(kernel.execute(code, {"sandbox_env": changed, "cell_env": env})) as cell:
                    async for message in cell:
                        if line := lines.translate(message["msg_type"], message["content"]):
                            await emit(line)
            except KernelDied:
                self._kernel = None
                raise

    async def restart(self) -> None:
        await self._stop("its context was restarted")
        async with self._turn:
            await self._live_kernel()

    async def close(self) -> None:
        self._removed = True
        await self._stop("its context was removed")

    async def _stop(self, reason: str) -> None:
        """It does not wait for its turn, so that it ends a running cell."""
        kernel, self._kernel = self._kernel, None
        if kernel is not None:
            await kernel.stop(reason)

    async def _live_kernel(self) -> Kernel:
        if not self._removed and (self._kernel is None or self._kernel.fate is not None):
            self._applied = await self._sandbox.variables()
            self._kernel = await Kernel.start(languages.COMMANDS[self.language], self.cwd, self._applied)
        if self._removed or self._kernel is None:
            await self.close()
            raise NotFound(f"context {self.id} was removed")
        return self._kernel


class Contexts:
    def __init__(self) -> None:
        self._sandbox = Sandbox()
        self._by_id: dict[str, Context] = {}
        self._defaults: dict[str, Context] = {}

    def all(self) -> list[Context]:
        return list(self._by_id.values())

    def get(self, id: str) -> Context:
        if id not in self._by_id:
            raise NotFound(f"context {id} not found")
        return self._by_id[id]

    def default(self, language: str) -> Context:
        context = self._defaults.get(language)
        if context is None or context.id not in self._by_id:
            context = self._defaults[language] = Context(language, Path.home(), self._sandbox)
            self._by_id[context.id] = context
        return context

    async def create(self, language: str, cwd: str | None) -> Context:
        context = Context(language, Path.home() / (cwd or ""), self._sandbox)
        if not os.path.isdir(context.cwd):
            raise Invalid(f"cannot work in {context.cwd}: there is no such directory")
        await context.restart()
        self._by_id[context.id] = context
        return context

    async def remove(self, context: Context) -> None:
        self._by_id.pop(context.id, None)
        await context.close()

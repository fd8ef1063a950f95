"""Starts and stops the service."""

import asyncio
import signal

from tornado.web import Application

from . import e2b, opensandbox
from .contexts import Contexts


async def serve() -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    contexts, warm = Contexts(), asyncio.Event()
    # It listens first, so that after a boot an early request waits for the kernel and is not refused.
    for api in (e2b, opensandbox):
        application = Application(api.routes(), contexts=contexts, warm=warm, log_function=lambda _: None)
        application.listen(api.PORT, "127.0.0.1")
    try:
        await contexts.default("python").warm_up()
        warm.set()
        await stopping.wait()
    finally:
        for context in contexts.all():
            await contexts.remove(context)


def main() -> None:
    asyncio.run(serve())

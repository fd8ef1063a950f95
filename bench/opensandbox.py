"""What OpenSandbox's API adds to the native one."""

import json
import os
from contextlib import ExitStack
from functools import partial
from time import perf_counter

from opensandbox import SandboxSync
from opensandbox.models.execd_sync import ExecutionHandlersSync

from harness.server import Server

from . import lifecycle
from .subjects import ECHO, Native, expect
from .thin import Thin
from .timing import alternate, heading, row

# The SDK's defaults.
LIMITS = {"cpu": "1", "memory": "2Gi"}


class Requests(Native):
    """Sends the requests that the SDK sends, with the client that the native API is measured with."""

    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self.execd = Thin(("127.0.0.1", server.port), {})

    def create(self, large: bool = False) -> str:
        body = {"image": {"uri": "base"}, "timeout": 600, "resourceLimits": LIMITS}
        id = str(
            self.http.call("POST", "/v1/sandboxes", body | {"entrypoint": ["tail", "-f", "/dev/null"]})["id"]
        )
        self.execd.headers |= self.http.call("GET", f"/v1/sandboxes/{id}/endpoints/44772")["headers"]
        self.http.call("GET", f"/v1/sandboxes/{id}/endpoints/18080")
        self.execd.call("GET", f"/v1/sandboxes/{id}/proxy/44772/ping")
        return id

    def echo(self, id: str) -> float:
        with self.execd.open(
            "POST", f"/v1/sandboxes/{id}/proxy/44772/command", {"command": " ".join(ECHO)}
        ) as stream:
            *_, first = (stream.readline() for _ in range(3))
            arrived = perf_counter()
            stream.read()
        expect(json.loads(first.removeprefix(b"data:")).get("text"), "hello")
        return arrived


class Sdk(Native):
    def create(self, large: bool = False) -> str:
        self.sandbox = SandboxSync.create("base")
        return str(self.sandbox.id)

    def echo(self, id: str) -> float:
        arrivals: list[float] = []
        handlers = ExecutionHandlersSync(on_stdout=lambda _: arrivals.append(perf_counter()))
        expect(self.sandbox.commands.run(" ".join(ECHO), handlers=handlers).logs.stdout[0].text, "hello")
        return arrivals[0]


def measure(server: Server) -> None:
    os.environ.update({name: value for name, value in server.env.items() if name.startswith("OPEN_SANDBOX_")})
    subjects = [Native(server), Requests(server), Sdk(server)]
    creates = alternate([partial(lifecycle.create, subject) for subject in subjects], lifecycle.ROUNDS)
    with ExitStack() as stack:
        ids = [stack.enter_context(lifecycle.prepared(subject, "")) for subject in subjects]
        trials = [partial(lifecycle.command, *pair) for pair in zip(subjects, ids, strict=True)]
        commands = alternate(list(trials), lifecycle.ROUNDS)
    heading(
        "ms, median / p95",
        "Native",
        "The SDK's requests",
        "Added",
        "Target",
        "With the SDK's own work",
        "Failures",
    )
    for name, (native, requests, sdk) in [("create to first output", creates), ("command", commands)]:
        added = f"{1000 * (requests.median - native.median):.1f}"
        row(name, native, requests, added, "under 5", sdk, native.failures + requests.failures + sdk.failures)

"""What many sleeping sandboxes cost the server."""

import sys
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter

from harness import kernel, until
from harness.server import Server

from .subjects import Native
from .timing import alternate, heading, row

COUNT = 10_000
# A start looks at neither kind, and a dump takes several times as long as a stop.
HIBERNATE_EVERY = 20


def measure(server: Server) -> None:
    def add(number: int) -> None:
        server.create(outbound=False).pause("stopped" if number % HIBERNATE_EVERY else "hibernated")
        if number % 1000 == 0:
            print(f"{number} of {COUNT} sandboxes asleep", file=sys.stderr)

    def start() -> float:
        # With nothing awake, this unmounts the pool too.
        server.stop()
        began = perf_counter()
        server.launch("--spares=0")
        return perf_counter() - began

    def page() -> float:
        client = Native(server).http
        began = perf_counter()
        client.call("GET", "/api/sandboxes?limit=100")
        return perf_counter() - began

    with server.running_with("--spares=0"), ThreadPoolExecutor(8) as threads:
        list(threads.map(add, range(COUNT)))
        until(lambda: kernel.router_links(server.directory) == 0)
        held = len(kernel.cgroups(server.owner)) - len(kernel.cgroup_roots(server.owner))
        starts, pages = alternate([start, page], 10)
        asleep = server.call("GET", "status")["sandboxes"]
        heading(
            f"ms, median / p95, with {asleep['stopped']} stopped and {asleep['hibernated']} hibernated",
            "Hibernal",
            "Target",
            "Failures",
        )
        row("server start, with mounting the pool", starts, 1000, starts.failures)
        row("a page of 100", pages, 1000, pages.failures)
        row("cgroups and processes that they hold", held + len(kernel.processes(server.owner)), 0, 0)

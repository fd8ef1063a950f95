"""What an idle, running sandbox costs in memory."""

import time
from pathlib import Path

from harness import MIB, kernel, sh

from .subjects import Native
from .timing import heading, row

COUNT = 500
# Everything that the kernel holds for processes, namespaces, links and cgroups, and cannot give back.
UNRECLAIMABLE = ["AnonPages", "Shmem", "SUnreclaim", "KernelStack", "PageTables", "Percpu", "VmallocUsed"]


def fields(path: str) -> dict[str, int]:
    rows = (line.split() for line in Path(path).read_text().splitlines() if line.endswith("kB"))
    return {name.rstrip(":"): int(size) * 1024 for name, size, _ in rows}


def usage(native: Native) -> list[int]:
    sh(f"sync --file-system {native.server.directory}/pool")
    # Long enough for the kernel to free what is pending, and for a round of the server's metrics.
    time.sleep(8)
    host, server = fields("/proc/meminfo"), fields(f"/proc/{native.server.process.pid}/status")
    return [sum(host[name] for name in UNRECLAIMABLE), host["SReclaimable"], server["RssAnon"]]


def measure(native: Native) -> None:
    before = usage(native)
    for _ in range(COUNT):
        native.echo(native.create())
    fixed, caches, server = (
        (after - was) / COUNT / MIB for after, was in zip(usage(native), before, strict=True)
    )
    alive = len(
        kernel.sandboxes(native.server.owner) & {found["id"] for found in native.server.list(state="running")}
    )
    heading(
        "MiB for each idle sandbox", "In all", "Target", "Of that, the server's", "Of that, kernel caches"
    )
    row(f"{alive} at once", f"{fixed + caches:.2f}", 2, f"{server:.2f}", f"{caches:.2f}")
    native.server.purge_all()

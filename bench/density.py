"""What running sandboxes cost in memory, and in the server's CPU time."""

import os
import time
from pathlib import Path

from harness import MIB, kernel, sh
from harness.server import Box

from .subjects import Native
from .timing import heading, row

COUNT = 1000
# The meters look closely at every sandbox once in that time, until they have found it at rest.
WINDOW = 60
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


def load(native: Native) -> str:
    """As a share of one core."""

    def used() -> float:
        times = Path(f"/proc/{native.server.process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return sum(map(int, times)) / os.sysconf("SC_CLK_TCK")

    before = used()
    time.sleep(WINDOW)
    return f"{(used() - before) / WINDOW:.2%}"


def measure(native: Native) -> None:
    before = usage(native)
    ids = []
    for _ in range(COUNT):
        ids.append(native.create())
        native.echo(ids[-1])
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

    heading("The whole server's share of a core", "Hibernal", "Target")
    # Until every meter has been told of the commands above.
    time.sleep(WINDOW)
    row(f"{alive} idle", load(native), "1%")
    for id in ids:
        Box(native.server, id).spawn("sleep 600")
    row(f"{alive} with a command running, so that every meter moves", load(native), "2%")
    native.server.purge_all()

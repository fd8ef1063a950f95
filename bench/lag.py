"""How long a write takes to become recoverable, and how much a lost host really loses."""

import bisect
import random
import statistics
import time
from collections import defaultdict
from datetime import datetime
from pathlib import Path

from harness import MIB, sh
from harness.hosts import Host
from harness.server import Box

from .saves import quiet
from .stores import Site, site
from .timing import heading, row

SECONDS = 40
LOSSES = 3
# Each block starts with the time of its writing.
WRITER = """import os, sys, time
size, period = int(sys.argv[1]), float(sys.argv[2])
log, due = open("/workspace/log", "wb", buffering=0), time.time()
for _ in range(int(180 / period)):
    log.write(b"%20.3f" % time.time() + os.urandom(size - 20))
    due += period
    time.sleep(max(0, due - time.time()))"""
HEAVY, LIGHT = (MIB // 16, 1 / 16), (4096, 1.0)


def writers(host: Host, count: int, load: tuple[int, float]) -> list[Box]:
    boxes = [host.create(outbound=False) for _ in range(count)]
    for box in boxes:
        box.spawn(f'exec python -S -c "$CODE" {load[0]} {load[1]}', env={"CODE": WRITER})
    time.sleep(5)
    return boxes


def lags(site: Site, boxes: list[Box], began: float, ended: float) -> list[float]:
    """For each sandbox and every 50 ms, the time until the store had a commit that shows that instant."""
    commits = defaultdict(list)
    for landed, method, key, _ in site.backend.answered:
        if method == "PUT" and "/saves/sandbox/" in key:
            commits[key.split("/")[-2]].append((int(key.rpartition("-")[2]) / 1000, landed))
    instants = [began + step / 20 for step in range(int(20 * (ended - began)))]
    return [
        commits[box.id][bisect.bisect(commits[box.id], (at, 0))][1] - at for box in boxes for at in instants
    ]


def measure_lag(
    site: Site, host: Host, name: str, count: int, load: tuple[int, float], latency: float
) -> None:
    site.reroute(host, latency)
    boxes, began = writers(host, count, load), time.time()
    time.sleep(SECONDS)
    ended = time.time()
    while min(datetime.fromisoformat(it["saved_at"]).timestamp() for it in host.list()) <= ended:
        if time.time() > ended + 60:
            raise TimeoutError("a sandbox is a minute behind")
        time.sleep(1)
    found = lags(site, boxes, began, ended)
    requests = sum(began < at < ended for at, *_ in site.backend.answered) / count * 3600 / (ended - began)
    figures = [statistics.median(found), statistics.quantiles(found, n=100)[98], max(found)]
    backlog = sh(f"btrfs subvolume list -d {host.directory}/pool").count("\n")
    row(
        f"{count} {name}",
        round(1000 * latency),
        *(f"{it:.2f}" for it in figures),
        5,
        round(requests),
        backlog,
    )
    host.purge_all()
    host.settle()
    quiet(host)


def measure_loss(site: Site, host: Host) -> None:
    losses = []
    for _ in range(LOSSES):
        site.reroute(host, 0.05)
        boxes = writers(host, 20, HEAVY)
        time.sleep(random.uniform(1, 5))
        host.kill()
        died = time.time()
        host.destroy()
        (host := site.start()).cli("recover")
        losses += [
            died - float(host.adopt(it).out(f"tail -c {HEAVY[0]} /workspace/log | head -c 20"))
            for it in boxes
        ]
        host.purge_all()
        host.settle()
    heading(f"Writes lost with the host, s, over {len(losses)} sandboxes", "Median", "Most", "Target")
    row("20 at 1 MiB/s, 50 ms", f"{statistics.median(losses):.2f}", f"{max(losses):.2f}", 5)


def measure(scratch: Path) -> None:
    with site(scratch) as (place, host):
        heading(
            "From a write to the store, s",
            "Latency, ms",
            "Median",
            "p99",
            "Most",
            "Target",
            "Requests an hour each",
            "Captures not yet cleared",
        )
        for latency in [0, 0.05]:
            measure_lag(place, host, "at 1 MiB/s", 20, HEAVY, latency)
        for count in [100, 150, 200]:
            measure_lag(place, host, "at 4 KiB/s", count, LIGHT, 0.05)
        measure_loss(place, host)

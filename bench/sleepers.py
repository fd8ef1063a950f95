"""What many sleepers cost the server. Most are copies of one's row, each with a subvolume and a qgroup."""

import fcntl
import json
import os
import sqlite3
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from time import perf_counter, sleep

from harness import kernel, until
from harness.server import Server

from . import lifecycle
from .subjects import Native
from .timing import Samples, Trial, alternate, heading, row

COUNT, REAL = 100_000, 500
# A start looks at neither kind, and a dump takes several times as long as a stop.
HIBERNATE_EVERY = 20
SUBVOL_CREATE_V2, QGROUP_ASSIGN, QGROUP_CREATE = 0x50009418, 0x40189429, 0x4010942A
FIRST_SHARD, SHARDS = 2 << 48 | 0x68696300, 64


def add_disk(disks: int, number: int) -> None:
    """It is empty. A snapshot of a template would take a commit of the pool for each."""
    qgroup = 1 << 48 | number
    fcntl.ioctl(disks, QGROUP_CREATE, struct.pack("2Q", 1, qgroup))
    fcntl.ioctl(disks, QGROUP_ASSIGN, struct.pack("3Q", 1, qgroup, FIRST_SHARD + number % SHARDS))
    fcntl.ioctl(disks, SUBVOL_CREATE_V2, bytearray(struct.pack("56x4040s", b"%012x" % number)))


def add_copies(server: Server) -> None:
    disks = os.open(server.directory / "pool/disks", os.O_DIRECTORY)
    with closing(sqlite3.connect(server.directory / "catalog.db")) as catalog, catalog:
        catalog.row_factory = sqlite3.Row
        seed = dict(catalog.execute("SELECT * FROM sandboxes WHERE state = 'stopped'").fetchone())
        insert = f"INSERT INTO sandboxes ({', '.join(seed)}) VALUES ({', '.join('?' * len(seed))})"
        for number in range(REAL, COUNT):
            add_disk(disks, number)
            record = json.loads(seed["record"]) | {"id": f"bench{number:016}", "disk": number}
            catalog.execute(insert, [*(seed | {"id": record["id"], "record": json.dumps(record)}).values()])
            if number % 10_000 == 0:
                print(f"{number} of {COUNT} sandboxes asleep", file=sys.stderr)
    os.close(disks)
    os.sync()


def sample(server: Server) -> dict[str, Samples]:
    def start() -> float:
        # With nothing awake, this unmounts the pool too.
        server.stop()
        began = perf_counter()
        server.launch()
        return perf_counter() - began

    def page() -> float:
        began = perf_counter()
        native.http.call("GET", "/api/sandboxes?limit=100")
        return perf_counter() - began

    (starts,) = alternate([start], 5)
    server.call("GET", "status")
    sleep(2)
    with lifecycle.prepared(native := Native(server), "") as id:
        trials: dict[str, Trial] = {
            "a page of 100": page,
            "create to first output": partial(lifecycle.create, native),
            "command round trip": partial(lifecycle.command, native, id),
            "pause": partial(lifecycle.pause, native, id),
            "resume from stopped to first output": partial(lifecycle.start, native, id),
        }
        found = {name: alternate([trial], lifecycle.ROUNDS)[0] for name, trial in trials.items()}
    with server.running_with("--spares=0"):
        (found["create with no spare ready"],) = alternate([partial(lifecycle.create, Native(server))], 30)
    return found | {"server start, with mounting the pool": starts}


def measure(server: Server) -> None:
    def add(number: int) -> None:
        server.create(outbound=False).pause("stopped" if number % HIBERNATE_EVERY else "hibernated")

    with server.running_with("--spares=0"), ThreadPoolExecutor(8) as threads:
        list(threads.map(add, range(REAL)))
        until(lambda: kernel.router_links(server.directory) == 0)
        held = len(kernel.cgroups(server.owner)) - len(kernel.cgroup_roots(server.owner))
        held += len(kernel.processes(server.owner))
    few = sample(server)
    server.kill()
    add_copies(server)
    server.start()
    try:
        many, asleep = sample(server), server.call("GET", "status")["sandboxes"]
        heading(
            "ms, median / p95", f"{REAL} asleep", f"{asleep['stopped'] + asleep['hibernated']:,}", "Failures"
        )
        for name, samples in few.items():
            row(name, samples, many[name], samples.failures + many[name].failures)
        row("cgroups and processes that they hold", held, "", 0)
    finally:
        server.sql("DELETE FROM sandboxes WHERE id LIKE 'bench%'")

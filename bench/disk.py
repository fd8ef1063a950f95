"""fio in a sandbox, and on the filesystem that holds the pool's loop file."""

import json
import os
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import sh
from harness.server import Server

from .subjects import WORKSHOP
from .timing import heading, row

ROUNDS = 3
FIO = "fio --name=job --output-format=json --bs=4k --time_based"
RANDOM = "--filename=/workspace/large --size=1g --direct=1 --ioengine=libaio --iodepth=16 --runtime=15"
FILL = "head -c 1G /dev/urandom >/workspace/large; sync /workspace/large"
SYNCED = "--filename=/workspace/log --size=1g --fallocate=none --create_on_open=1 --fsync=1 --runtime=3"

Place = Callable[[str], str]


def places(scratch: Path, server: Server) -> list[Place]:
    """Each runs a script: on the host, and in a sandbox."""
    sh(f"mkdir {scratch}/root; tar --extract --file {WORKSHOP} --directory {scratch}/root")
    sh(f"cp -a /dev/urandom {scratch}/root/dev/")
    server.cli("template", "import", "base", str(WORKSHOP))
    return [lambda script: sh(f"chroot {scratch}/root sh -c '{script}'"), server.create().out]


def fio(run: Place, options: str) -> Any:
    os.sync()
    return json.loads(run(f"rm -f /workspace/log; {FIO} {options}"))["jobs"][0]


def measure_random(scratch: Path, server: Server) -> None:
    def rate(run: Place, pattern: str) -> float:
        job = fio(run, f"{RANDOM} --rw={pattern}")
        return float(job["read"]["iops"] + job["write"]["iops"])

    for run in (both := places(scratch, server)):
        run(FILL)
    heading("Random 4 KiB a second, at depth 16", "Host", "Hibernal", "Target")
    for name, pattern in {"reads": "randread", "writes": "randwrite", "both in turn": "randrw"}.items():
        rounds = [[rate(run, pattern) for run in both] for _ in range(ROUNDS)]
        row(name, *(f"{statistics.median(it):,.0f}" for it in zip(*rounds, strict=True)), "20,000")


def measure_fsync(scratch: Path, server: Server) -> None:
    """What the loop device is asked is what a device of the pool's own would be."""

    def sample(run: Place, device: str) -> list[float]:
        def counters() -> list[float]:
            fields = [int(field) for field in Path(f"/sys/dev/block/{device}/stat").read_text().split()]
            return [fields[4], fields[6] / 2]

        os.sync()
        before, job, after = counters(), fio(run, f"{SYNCED} --rw=write")["write"], counters()
        costs = ((now - then) / job["total_ios"] for now, then in zip(after, before, strict=True))
        return [1000 / job["iops"], *costs]

    (host, sandbox), number = places(scratch, server), scratch.stat().st_dev
    disk = f"{os.major(number)}:{os.minor(number)}"
    loop = sh(f"losetup --noheadings --output MAJ:MIN --associated {server.directory}/pool.img").strip()
    heading("To append 4 KiB and fsync", "ms", "Writes to the device", "KiB")
    cases = {
        "host": (host, disk),
        "sandbox": (sandbox, disk),
        "the same, above the loop file": (sandbox, loop),
    }
    for name, case in cases.items():
        rounds = [sample(*case) for _ in range(ROUNDS)]
        row(name, *(f"{statistics.median(it):.2f}" for it in zip(*rounds, strict=True)))

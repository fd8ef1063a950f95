"""What saving and restoring take, against restic."""

import time
from collections.abc import Callable
from pathlib import Path

from harness import GIB, MIB, sh, until
from harness.hosts import Host
from harness.server import Box

from .stores import Restic, Site, site
from .timing import Samples, alternate, heading, row

ROUNDS = 3
SELDOM = {"save_interval_seconds": 86400, "disk_bytes": 24 * GIB}
CHANGE_TEN = "for n in $(seq 0 9); do date +%N >>/workspace/$((n * 9))/$n; done"
PATCH = "dd if=/dev/urandom of=/workspace/big bs=4K count=1 conv=notrunc seek=$(shuf -n 1 -i 0-524287)"
BUILD = """cd /workspace; rm -rf ./*
for n in 1 2 3; do mkdir $n; cp -r /usr/lib/python3.11 /usr/lib/python3/dist-packages $n; done
python -m compileall -fqq -j 2 -o 0 -o 1 -o 2 .; tar -czf dist.tgz 1"""


def filled(host: Host, files: int, size: int) -> tuple[Box, Path]:
    """A sandbox with files of random bytes that are not saved yet, and where the host finds them."""
    before = set(host.subvolumes("disks"))
    box = host.create(**SELDOM)
    (disk,) = set(host.subvolumes("disks")) - before
    box.save()
    box.out(f"""python -c 'import os
for n in range({files}):
    if n % 1000 == 0: os.mkdir(f"/workspace/{{n // 1000}}")
    open(f"/workspace/{{n // 1000}}/{{n % 1000}}", "wb").write(os.urandom({size}))' && sync -f /workspace""")
    return box, disk / "upper/workspace"


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def report(name: str, restic: Samples, hibernal: Samples, target: object) -> None:
    row(
        name,
        restic,
        hibernal,
        f"{restic.median / hibernal.median:.1f}",
        target,
        restic.failures + hibernal.failures,
    )


def restore(host: Host, box: Box) -> float:
    box.pause("stopped")
    box.pause("archived")
    until(lambda: not host.subvolumes("disks"))
    quiet(host)
    return timed(lambda: box.out("true"))


def quiet(host: Host) -> None:
    sh(f"btrfs -q subvolume sync {host.directory}/pool >/dev/null; sync")


def whole(site: Site, host: Host) -> None:
    results = [Samples() for _ in range(6)]
    for _ in range(ROUNDS):
        (box, files), restic = filled(host, 50_000, GIB // 50_000), Restic(site)
        target = host.directory / "pool/restic"
        times = [restic("backup", files)]
        quiet(host)
        times.append(timed(box.save))
        sh(f"btrfs -q subvolume create {target}; sync")
        times.append(restic("restore", "latest", "--target", target) + timed(lambda: sh(f"sync -f {target}")))  # noqa: B023
        sh(f"btrfs -q subvolume delete {target}")
        for latency in [None, 0, 0.05]:
            site.reroute(host, latency)
            times.append(restore(host, box))
        site.reroute(host, None)
        box.remove(purge=True)
        for samples, took in zip(results, times, strict=True):
            samples.seconds.append(took)
    report("first save of 1 GiB in 50,000 files", results[0], results[1], 2)
    report("restore of the same", results[2], results[3], 2)
    row("restore through a relay", "", results[4], "", "", 0)
    row("the same with 50 ms of latency", "", results[5], "", "", 0)


def ten_among(site: Site, host: Host, count: int) -> None:
    (box, files), restic = filled(host, count, 100), Restic(site)
    restic("backup", files)
    box.save()

    def after_a_change(work: Callable[[], object]) -> Callable[[], float]:
        def trial() -> float:
            box.out(CHANGE_TEN)
            return timed(work)

        return trial

    (theirs,) = alternate(
        [after_a_change(lambda: restic("backup", files))], ROUNDS if count <= 100_000 else 1
    )
    (ours,) = alternate([after_a_change(box.save)], 30)
    report(f"save of 10 changed files among {count:,}", theirs, ours, 10)
    box.remove(purge=True)


def patch(site: Site, host: Host) -> None:
    def read() -> int:
        return int(Path(f"/proc/{host.process.pid}/io").read_text().split()[1])

    box, costs = host.create(**SELDOM), []
    box.out("head -c 2G /dev/urandom >/workspace/big")
    box.save()
    site.reroute(host, 0)
    box.save()
    for _ in range(30):
        box.out(PATCH)
        site.backend.answered.clear()
        before = read()
        box.save()
        costs.append(
            (read() - before, sum(size for *_, size in site.backend.answered), len(site.backend.answered))
        )
    reads, uploads, requests = zip(*costs, strict=True)
    row("4 KiB changed in a file of 2 GiB: most KiB read", max(reads) >> 10, 2048)
    row("most KiB uploaded", max(uploads) >> 10, 2048)
    row("most requests", max(requests[1:]), 3)
    row("requests the first time after a restart", requests[0], "")
    box.call("PATCH", "", json={"save_interval_seconds": 2})
    box.save()
    site.backend.answered.clear()
    time.sleep(20)
    row("requests in 20 s for an idle sandbox", len(site.backend.answered), 0)
    box.remove(purge=True)
    site.reroute(host, None)


def build(host: Host) -> None:
    saved, unsaved = host.create(), host.create(lifetime_seconds=3600)

    def trial(box: Box) -> Callable[[], float]:
        def run() -> float:
            host.settle()
            quiet(host)
            return timed(lambda: box.out(BUILD))

        return run

    without, with_saves = alternate([trial(unsaved), trial(saved)], 7)
    row("a build without saves, ms", without, "")
    row("with saves", with_saves, "")
    row("slowdown, %", f"{100 * (with_saves.median / without.median - 1):.1f}", 10)
    host.purge_all()


def measure_speed(scratch: Path) -> None:
    with site(scratch) as (place, host):
        heading("ms, median / p95", "restic", "Hibernal", "Times faster", "Target", "Failures")
        whole(place, host)
        for count in [100_000, 1_000_000]:
            ten_among(place, host, count)


def measure_costs(scratch: Path) -> None:
    with site(scratch) as (place, host):
        heading("", "Hibernal", "Target")
        patch(place, host)
        build(host)


def measure_memory(scratch: Path) -> None:
    with site(scratch) as (_, host):
        box, _ = filled(host, 40_000, 20 * GIB // 40_000)
        heading("20 GiB in 40,000 files", "s", "Server's peak, MiB", "Target")
        steps: dict[str, Callable[[], object]] = {
            "first save": box.save,
            "collection": lambda: host.cli("gc"),
            "verifying, and archiving": lambda: box.pause("archived"),
            "restore": lambda: box.out("true"),
        }
        for name, step in steps.items():
            quiet(host)
            row(name, f"{timed(step):.0f}", host.peak_memory() // MIB, 256)


def measure_return(scratch: Path) -> None:
    with site(scratch) as (_, host):
        heading("From the store to a first command", "s")
        for gibibytes in [1, 10]:
            box, _ = filled(host, 2000 * gibibytes, GIB // 2000)
            row(f"{gibibytes} GiB in {2000 * gibibytes:,} files", f"{restore(host, box):.1f}")
            box.remove(purge=True)

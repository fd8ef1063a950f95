"""The chart on the lab's Kubernetes: against a pod, through another node, after a death, and its catalog."""

import itertools
import os
import ssl
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from time import perf_counter

import httpx

from harness import until
from harness.postgres import run
from harness.release import Release
from harness.server import Box, Refused

from . import lifecycle
from .subjects import Native
from .timing import Samples, alternate, heading, row

DEATHS = 3
COUNT = 50
WATCHED = 20


class Pods:
    """Each has a local volume, which is bound already, and its first output is a file there."""

    def __init__(self, release: Release) -> None:
        lab, self.numbers = release.lab, itertools.count()
        (volume := lab.directory / "bench").mkdir()
        self.output = volume / "output"
        claim = {
            "storageClassName": "bench",
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Gi"}},
        }
        lab.apply(
            lab.volume("bench", lab.machines[0], volume, "bench"),
            {
                "apiVersion": "v1",
                "kind": "PersistentVolumeClaim",
                "metadata": {"name": "bench"},
                "spec": claim,
            },
        )
        until(lambda: lab.get("pvc", "bench")["status"]["phase"] == "Bound")
        context = ssl.create_default_context(cafile=lab.authority.certificate)
        context.load_cert_chain(*lab.admin)
        self.http = httpx.Client(
            base_url=f"https://{lab.address}:{lab.port}/api/v1/namespaces/default", verify=context
        )

    def create(self) -> float:
        name, script = (
            f"bench-{next(self.numbers)}",
            "trap exit TERM; echo hello >/data/output; sleep 99 & wait",
        )
        container = {"name": "c", "image": "localhost/busybox:1", "command": ["/bin/sh", "-c", script]}
        spec = {
            "containers": [container | {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}],
            "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "bench"}}],
        }
        began = perf_counter()
        self.http.post("pods", json={"metadata": {"name": name}, "spec": spec}).raise_for_status()
        until(self.output.exists)
        took = perf_counter() - began
        self.http.delete(f"pods/{name}")
        until(lambda: self.http.get(f"pods/{name}").status_code == 404)
        self.output.unlink()
        # The kubelet goes on clearing it away, on the cores that the next sample needs.
        time.sleep(1)
        return took


def measure_speed(release: Release) -> None:
    service, (one, other) = Native(release.service), (Native(release.client_of(it)) for it in release.pods())

    def across() -> float:
        began, id = perf_counter(), one.create()
        took = other.echo(id) - began
        one.remove(id)
        return took

    pod, *ours = alternate(
        [Pods(release).create, partial(lifecycle.create, service), across], lifecycle.ROUNDS
    )
    heading(
        "ms to first output, median / p95",
        "A pod with a volume",
        "Hibernal",
        "Times faster",
        "Target",
        "Failures",
    )
    for name, it in zip(["create", "create, with the command sent to the other node"], ours, strict=True):
        row(name, pod, it, f"{pod.median / it.median:.0f}", 20, pod.failures + it.failures)

    id = one.create()

    def after_silence(node: Native) -> float:
        time.sleep(2.5)
        return lifecycle.command(node, id)

    heading(
        "ms to first output, median / p95", "At its node", "Through the other", "Added", "Target", "Failures"
    )
    for name, trial, rounds in [
        ("a command", lambda node: lifecycle.command(node, id), 100),
        ("the same after 2.5 s of silence", after_silence, 15),
    ]:
        near, far = alternate([partial(trial, one), partial(trial, other)], rounds)
        row(name, near, far, f"{1000 * (far.median - near.median):.1f}", 2, near.failures + far.failures)


def measure_deaths(release: Release) -> None:
    samples = Samples()
    for _ in range(DEATHS):
        (box := release.service.create()).out("echo kept >file")
        box.save()
        machine, survivor = release.sides(box)
        began, found = perf_counter(), ""
        machine.kill()
        while not found and perf_counter() < began + 120:
            with suppress(Refused):
                found = Box(survivor, box.id).out("cat file")
        samples.seconds.append(perf_counter() - began)
        samples.failures += found != "kept"
        machine.lose_volume()
        machine.start()
        release.await_whole()
        release.await_spares()
    heading("s, each round", "Hibernal", "Target", "Failures")
    row(
        "from a machine's death to the first command elsewhere",
        ", ".join(f"{it:.1f}" for it in samples.seconds),
        30,
        samples.failures,
    )


def measure_costs(release: Release) -> None:
    url, node = release.values["postgres"]["url"], Native(release.client_of(min(release.pods())))

    def totals() -> list[float]:
        """Commits, KiB of the write-ahead log, and milliseconds of PostgreSQL's CPU."""
        main, ticks = release.postgres.process.pid, 0
        for pid in [main, *Path(f"/proc/{main}/task/{main}/children").read_text().split()]:
            with suppress(OSError):
                ticks += sum(map(int, Path(f"/proc/{pid}/stat").read_text().split()[13:17]))
        ((commits, logged),) = run(url, "SELECT SUM(commits), pg_current_wal_lsn() - '0/0' FROM writers")
        return [float(commits), float(logged) / 1024, 1000 * ticks / os.sysconf("SC_CLK_TCK"), perf_counter()]

    def spent(work: Callable[[], object]) -> list[float]:
        before = totals()
        work()
        # Its saves follow.
        time.sleep(3)
        return [now - then for now, then in zip(totals(), before, strict=True)]

    time.sleep(5)
    idle = spent(lambda: time.sleep(WATCHED))
    heading("The catalog, for each", "Commits", "Log, KiB", "CPU, ms")
    row("second of an idle node", *(f"{it / idle[-1] / 2:.1f}" for it in idle[:-1]))

    def report(
        name: str, work: Callable[[], object], count: Callable[[float], float] = lambda _: COUNT
    ) -> None:
        *amounts, seconds = spent(work)
        beyond = (it - still * seconds / idle[-1] for it, still in zip(amounts, idle, strict=False))
        row(name, *(f"{it / count(seconds):.1f}" for it in beyond))

    boxes: list[Box] = []
    sizes = {"memory_bytes": 64 << 20}
    report("create", lambda: boxes.extend(node.server.create(**sizes) for _ in range(COUNT)))
    report("command", lambda: [node.echo(box.id) for box in boxes])
    for box in boxes[:10]:
        box.spawn("while :; do date >>file; sleep 1; done")
    time.sleep(3)
    report("second of a sandbox that writes", lambda: time.sleep(WATCHED), lambda seconds: 10 * seconds)
    for box in boxes[:10]:
        box.pause("stopped")
        box.resume()
    time.sleep(3)
    report("sleep and wake", lambda: [(box.pause(), box.pause("hibernated"), box.resume()) for box in boxes])  # type: ignore[func-returns-value]
    for box in boxes:
        box.pause("archived")
    tables = " + ".join(
        f"(SELECT SUM(pg_column_size(t.*)) FROM {table} t)"
        for table in ["sandboxes", "events", "commands", "stored_subvolumes"]
    )
    ((size,),) = run(url, f"SELECT ({tables}) / COUNT(*) FROM sandboxes")
    print(f"\nThe rows of a sandbox with that history take {size / 1024:.1f} KiB.")
    release.service.purge_all()


def measure(scratch: Path, stack: ExitStack) -> None:
    release = Release(scratch, stack, "--fsync=on")
    measure_speed(release)
    measure_costs(release)
    measure_deaths(release)

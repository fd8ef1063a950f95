"""Create, command, pause and resume."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter, sleep

from harness.server import Server

from .subjects import ECHO, Native, Subject
from .timing import Samples, Trial, alternate, heading, rest, row

ROUNDS = 30
BURST = 100
# The marker appears once the memory is in use.
FILL_MEMORY = """(python -c 'import time; heap = b"x" * (4 << 30); open("/tmp/full", "w"); time.sleep(9999)' &
    ) >/dev/null 2>&1; timeout 100 sh -c 'until [ -e /tmp/full ]; do sleep 0.1; done'"""
FILL_DISK = "head -c 10G /dev/zero >/tmp/large && sync /tmp/large"


def create(subject: Subject) -> float:
    began = perf_counter()
    id = subject.create()
    try:
        return subject.echo(id) - began
    finally:
        subject.remove(id)


def burst(subject: Subject) -> float:
    """From the first request to the last first output. One failure fails it."""
    ids = []

    def one(_: int) -> float:
        ids.append(id := subject.create())
        return subject.echo(id)

    try:
        with ThreadPoolExecutor(BURST) as threads:
            began = perf_counter()
            return max(threads.map(one, range(BURST))) - began
    finally:
        with ThreadPoolExecutor(8) as threads:
            list(threads.map(subject.remove, ids))
        # The kernel takes seconds to free so many namespaces.
        sleep(5)


def command(subject: Subject, id: str) -> float:
    began = perf_counter()
    return subject.echo(id) - began


def pause(subject: Subject, id: str) -> float:
    began = perf_counter()
    subject.pause(id)
    took = perf_counter() - began
    subject.thaw(id)
    return took


def thaw(subject: Subject, id: str) -> float:
    subject.pause(id)
    rest()
    began = perf_counter()
    subject.thaw(id)
    return subject.echo(id) - began


def start(subject: Subject, id: str) -> float:
    subject.stop(id)
    rest()
    began = perf_counter()
    subject.start(id)
    return subject.echo(id) - began


@contextmanager
def prepared(subject: Subject, script: str) -> Iterator[str]:
    id = subject.create(large=bool(script))
    try:
        subject.shell(id, script or "true")
        yield id
    finally:
        subject.remove(id)


def report(name: str, target: int, results: list[Samples]) -> None:
    docker, native, sdk = results
    failures = sum(samples.failures for samples in results)
    row(name, docker, native, f"{docker.median / native.median:.1f}", target, sdk, failures)


def measure_create(subjects: list[Subject], name: str, target: int) -> None:
    report(name, target, alternate([partial(create, subject) for subject in subjects], ROUNDS))


def measure_floor(native: Native) -> None:
    """What a command needs whoever runs it."""

    def echo() -> float:
        (output, into), began = os.pipe(), perf_counter()
        child = os.posix_spawn(
            ECHO[0], ECHO, {"LANG": "C.UTF-8"}, file_actions=[(os.POSIX_SPAWN_DUP2, into, 1)]
        )
        os.read(output, 100)
        took = perf_counter() - began
        os.waitpid(child, 0)
        os.close(output)
        os.close(into)
        return took

    def request() -> float:
        began = perf_counter()
        native.http.open("GET", "/health").read()
        return perf_counter() - began

    heading("ms, median / p95", "Floor")
    for name, samples in zip(
        ["`echo` on the host", "`/health`"], alternate([echo, request], ROUNDS), strict=True
    ):
        row(name, samples)


def measure_burst(peer: Subject, server: Server) -> None:
    heading("ms, median / p95", "Docker", "Hibernal", "Times faster", "Target", "Failures")
    docker, usual = alternate([partial(burst, subject) for subject in [peer, Native(server)]], 3)
    with server.running_with(f"--spares={BURST // 2}"):
        (stocked,) = alternate([partial(burst, Native(server))], 3)
    for name, ours in {f"{BURST} creates at once": usual, f"with {BURST // 2} spares": stocked}.items():
        row(name, docker, ours, f"{docker.median / ours.median:.1f}", 15, docker.failures + ours.failures)


def measure(
    subjects: list[Subject], name: str, target: int, trial: Callable[[Subject, str], float], script: str = ""
) -> None:
    with ExitStack() as stack:
        trials: list[Trial] = [
            partial(trial, subject, stack.enter_context(prepared(subject, script))) for subject in subjects
        ]
        report(name, target, alternate(trials, ROUNDS))

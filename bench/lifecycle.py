"""Create, command, pause and resume."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from time import perf_counter

from .subjects import Subject
from .timing import Samples, Trial, alternate, rest, row

ROUNDS = 30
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


def measure(
    subjects: list[Subject], name: str, target: int, trial: Callable[[Subject, str], float], script: str = ""
) -> None:
    with ExitStack() as stack:
        trials: list[Trial] = [
            partial(trial, subject, stack.enter_context(prepared(subject, script))) for subject in subjects
        ]
        report(name, target, alternate(trials, ROUNDS))

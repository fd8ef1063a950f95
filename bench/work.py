"""What an agent does all day, in the same root filesystem under Docker and Hibernal."""

import os
from functools import partial
from pathlib import Path
from time import perf_counter

from harness import sh
from harness.server import Server

from .subjects import WORKSHOP, Docker, Native, Subject
from .timing import Trial, alternate, heading, row

ROUNDS = 5
# What is done first and not timed, and the work.
JOBS = {
    "unpack a repository, and `git status`": (
        "rm -rf repository",
        "tar -xf /inputs/repository.tar && git -C repository status -s >changes",
    ),
    "`git status` again": ("true", "git -C repository status -s >changes"),
    "install the wheels of `code-interpreter-v1`": (
        "rm -rf site",
        "pip install --quiet --no-index --no-deps --target site /inputs/wheels/*.whl",
    ),
    "compile zstd": (
        "rm -f *.o",
        "ls /inputs/sources/common/*.c /inputs/sources/*compress/*.c | xargs -P 2 -n 1 gcc -c",
    ),
}


def trial(subject: Subject, id: str, before: str, work: str) -> float:
    subject.shell(id, f"cd /workspace && {before}")
    # Or one would be timed while the other's files are written out.
    os.sync()
    began = perf_counter()
    subject.shell(id, f"cd /workspace && {work}")
    return perf_counter() - began


def bare_unpack(archive: Path, directory: Path) -> float:
    """With no overlay and no sandbox."""
    sh(f"rm -rf {directory}/repository; sync")
    began = perf_counter()
    sh(f"tar -xf {archive} -C {directory}")
    return perf_counter() - began


def compare(name: str, trials: list[Trial], target: object) -> None:
    theirs, ours = alternate(trials, ROUNDS)
    row(name, theirs, ours, f"{ours.median / theirs.median:.2f}", target, theirs.failures + ours.failures)


def measure(docker: Docker, server: Server) -> None:
    docker.cli("import", str(WORKSHOP), "base")
    server.cli("template", "import", "base", str(WORKSHOP))
    subjects: list[Subject] = [docker, Native(server)]
    places = [(subject, subject.create()) for subject in subjects]
    heading("ms, median / p95", "Docker", "Hibernal", "Times as long", "Target", "Failures")
    for name, job in JOBS.items():
        compare(name, [partial(trial, *place, *job) for place in places], 1.1)
    sh(f"tar -xf {WORKSHOP} -C {(scratch := server.directory.parent)} --wildcards '*inputs/repository.tar'")
    unpack = partial(bare_unpack, scratch / "inputs/repository.tar")
    both: list[Trial] = [partial(unpack, scratch), partial(unpack, server.directory / "pool")]
    compare("`tar` alone, on the host's filesystem and on the pool", both, "")

"""Snapshots and forks of files, against `docker commit`."""

from functools import partial
from time import perf_counter

from .lifecycle import ROUNDS, prepared
from .subjects import Docker, Native, Subject
from .timing import Samples, alternate, heading, row

# Each commit takes as long as all the other samples together.
COMMITS = 3


def fill(gibibytes: int) -> str:
    return f"""python -c 'import os
block = os.urandom((1 << 30) // 50_000)
for directory in range({gibibytes} * 50):
    os.makedirs(f"/workspace/{{directory}}")
    for name in range(1000):
        open(f"/workspace/{{directory}}/{{name}}", "wb").write(block)' && sync -f /workspace"""


def change_one(subject: Subject, id: str) -> float:
    subject.shell(id, "date +%N >>/workspace/0/0")
    return perf_counter()


def commit(docker: Docker, id: str) -> float:
    began = change_one(docker, id)
    docker.http.call("POST", f"/commit?container={id}&repo=copy", {})
    return perf_counter() - began


def snapshot(native: Native, id: str) -> float:
    began = change_one(native, id)
    native.http.call("POST", f"/api/sandboxes/{id}/snapshots", {"memory": False})
    return perf_counter() - began


def start_from_commit(docker: Docker) -> float:
    began = perf_counter()
    id = docker.create(image="copy")
    took = docker.echo(id) - began
    docker.remove(id)
    return took


def fork(native: Native, source: str) -> float:
    began = change_one(native, source)
    id = native.http.call("POST", f"/api/sandboxes/{source}/fork", {"memory": False})["sandboxes"][0]["id"]
    took = native.echo(id) - began
    native.remove(id)
    return took


def report(name: str, docker: Samples, native: Samples, target: str) -> None:
    row(
        name,
        docker,
        native,
        f"{docker.median / native.median:.1f}",
        target,
        docker.failures + native.failures,
    )


def measure(docker: Docker, native: Native) -> None:
    heading("ms, median / p95", "Docker", "Hibernal", "Times faster", "Target", "Failures")
    with prepared(docker, fill(1)) as container, prepared(native, fill(1)) as small:
        (commits,) = alternate([partial(commit, docker, container)], COMMITS)
        (snapshots,) = alternate([partial(snapshot, native, small)], ROUNDS)
        report("snapshot of 1 GiB in 50,000 files", commits, snapshots, "500")
        starts, forks = alternate([partial(start_from_commit, docker), partial(fork, native, small)], ROUNDS)
        report("fork of those files to first output", starts, forks, "15, or 50 ms")
    with prepared(native, fill(10)) as large:
        (snapshots,) = alternate([partial(snapshot, native, large)], ROUNDS)
        report("snapshot of 10 GiB in 500,000 files, against the commit of 1 GiB", commits, snapshots, "500")
    native.server.purge_all()

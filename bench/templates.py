"""Importing, rebuilding and starting templates."""

import json
import os
import subprocess
from contextlib import closing
from functools import partial
from pathlib import Path
from time import perf_counter

from e2b_code_interpreter.code_interpreter_sync import Sandbox
from e2b_code_interpreter.models import Context

from harness.server import Box, Server
from harness.world import MIRROR, World

from .copies import fill
from .lifecycle import ROUNDS
from .subjects import Docker, Native, Sdk, expect
from .timing import Samples, Trial, alternate, heading, rest, row

SLOW_ROUNDS = 7
DOCKERFILE = """FROM base AS tools
RUN mkdir /out && python -m compileall -q /usr/lib/python3.11/json && date >/out/made
FROM base
ENV MODE=production
WORKDIR /srv
COPY --from=tools /out /opt/tools
COPY . .
RUN ls -R >/listed
"""


def load(docker: Docker, file: Path) -> float:
    docker.cli("rmi", "base")
    os.sync()
    began = perf_counter()
    docker.cli("load", f"--input={file}")
    return perf_counter() - began


def import_(server: Server, file: Path) -> float:
    os.sync()
    began = perf_counter()
    server.cli("template", "import", "image", str(file))
    took = perf_counter() - began
    server.cli("template", "rm", "image")
    server.cli("template", "prune")
    # btrfs frees a subvolume later, which must not fall into Docker's turn.
    subprocess.run(["btrfs", "-q", "subvolume", "sync", server.directory / "pool"], check=True)
    return took


def docker_build(docker: Docker, context: Path) -> float:
    began = perf_counter()
    docker.cli("build", "--quiet", "--network=none", str(context))
    return perf_counter() - began


def build(server: Server, context: Path, name: str = "app") -> float:
    began = perf_counter()
    server.cli("template", "build", name, str(context))
    return perf_counter() - began


def create(native: Native, template: str) -> float:
    began = perf_counter()
    id = native.http.call("POST", "/api/sandboxes", {"template": template})["id"]
    took = native.echo(id) - began
    native.remove(id)
    return took


def report(name: str, peer: Samples, own: Samples, target: str) -> None:
    row(name, peer, own, f"{peer.median / own.median:.2f}", target, peer.failures + own.failures)


def measure(docker: Docker, server: Server) -> None:
    heading("ms, median / p95", "Docker", "Hibernal", "Times faster", "Target", "Failures")
    docker.cli("save", f"--output={(file := docker.scratch / 'image.tar')}", "base")
    loads, imports = alternate([partial(load, docker, file), partial(import_, server, file)], SLOW_ROUNDS)
    report(f"import of a `docker save` file of {file.stat().st_size >> 20} MiB", loads, imports, "1")

    (context := docker.scratch / "context").mkdir()
    for number in range(1000):
        (context / f"{number}.py").write_bytes(os.urandom(10_000))
    (context / "Dockerfile").write_text(DOCKERFILE)
    builds = alternate([partial(docker_build, docker, context), partial(build, server, context)], SLOW_ROUNDS)
    report("unchanged rebuild, with 1,000 files of 10 kB", builds[0], builds[1], "1000 ms")

    (context / "Dockerfile").write_text(f"FROM base\nRUN {json.dumps(['sh', '-c', fill(5)])}\n")
    build(server, context, "large")
    heading("ms, median / p95", "`base`", "With 5 GiB more in 250,000 files", "Ratio", "Target", "Failures")
    with server.running_with("--spares=0"):
        native = Native(server)
        small, large = alternate([partial(create, native, name) for name in ["base", "large"]], ROUNDS)
    report("create to first output, with no spare ready", small, large, "1")


def add_up(sandbox: Sandbox, context: Context | None = None) -> float:
    expect(sandbox.run_code("1 + 1", context=context).text, "2")
    return perf_counter()


def first_result(server: Server) -> float:
    began = perf_counter()
    sandbox = Sandbox.create()
    took = add_up(sandbox) - began
    Box(server, sandbox.sandbox_id).remove(purge=True)
    return took


def first_result_after_a_boot(sandbox: Sandbox) -> float:
    sandbox.pause(keep_memory=False)
    rest()
    began = perf_counter()
    sandbox.connect(timeout=3600)
    return add_up(sandbox) - began


def result_of_a_new_kernel(sandbox: Sandbox) -> float:
    began = perf_counter()
    context = sandbox.create_code_context()
    took = add_up(sandbox, context) - began
    sandbox.remove_code_context(context)
    return took


def measure_interpreter(scratch: Path, server: Server) -> None:
    with closing(World(scratch)), server.running_with(MIRROR):
        Sdk(server)
        server.cli("template", "build", "code-interpreter-v1")
        stopped, running = (Sandbox.create(timeout=3600) for _ in range(2))
        trials: list[Trial] = [
            partial(first_result, server),
            partial(first_result_after_a_boot, stopped),
            partial(result_of_a_new_kernel, running),
        ]
        warm, booted, kernel = alternate(trials, ROUNDS // 2)
        server.purge_all()
    heading("ms, median / p95", "Cold", "Create to first result", "Times faster", "Target", "Failures")
    report("a boot that starts the service and its kernel", booted, warm, "3")
    report("a new kernel alone, in a running sandbox", kernel, warm, "")

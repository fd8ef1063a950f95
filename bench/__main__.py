"""Usage: python -m bench [GROUP...]"""

import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

from harness import BASE, ROOT, require_isolation, sh
from harness.server import Server
from harness.world import World

from . import (
    cluster,
    copies,
    density,
    disk,
    isolations,
    lag,
    lifecycle,
    meters,
    network,
    opensandbox,
    operations,
    saves,
    sleepers,
    templates,
    transfer,
    waking,
    work,
)
from .subjects import Docker, Native, Sdk, Subject
from .timing import heading

COLUMNS = ["Docker", "Hibernal", "Times faster", "Target", "Hibernal by E2B SDK", "Failures"]


def basics(docker: Docker, server: Server) -> None:
    def subjects() -> list[Subject]:
        return [docker, Native(server), Sdk(server)]

    heading("ms, median / p95", *COLUMNS)
    lifecycle.measure_create(subjects(), "create to first output", 30)
    with server.running_with("--spares=0"):
        lifecycle.measure_create(subjects(), "the same with no spare ready", 8)
    lifecycle.measure(subjects(), "command round trip", 20, lifecycle.command)
    lifecycle.measure(subjects(), "pause", 5, lifecycle.pause)
    lifecycle.measure(subjects(), "resume from frozen to first output", 12, lifecycle.thaw)
    lifecycle.measure(subjects(), "resume from stopped to first output", 8, lifecycle.start)
    lifecycle.measure_floor(Native(server))


def large(docker: Docker, server: Server) -> None:
    subjects: list[Subject] = [docker, Native(server), Sdk(server)]
    heading("ms, median / p95", *COLUMNS)
    lifecycle.measure(subjects, "pause with 4 GiB in use", 5, lifecycle.pause, lifecycle.FILL_MEMORY)
    lifecycle.measure(
        subjects, "resume from stopped with 10 GiB on disk", 8, lifecycle.start, lifecycle.FILL_DISK
    )


def alone(scratch: Path, stack: ExitStack) -> Server:
    (server := Server(scratch / "hibernal", "--default-idle=off", "--hibernate-after=1h")).start()
    stack.callback(server.close)
    server.cli("template", "import", "base", str(BASE))
    os.sync()
    return server


def with_docker(measure: Callable[[Docker, Server], None]) -> Callable[[Path, ExitStack], None]:
    def run(scratch: Path, stack: ExitStack) -> None:
        stack.callback((docker := Docker(scratch)).close)
        print(f"\nDocker {docker.version}")
        measure(docker, alone(scratch, stack))

    return run


GROUPS: dict[str, Callable[[Path, ExitStack], None]] = {
    "basics": with_docker(basics),
    "burst": with_docker(lifecycle.measure_burst),
    "work": with_docker(work.measure),
    "disk": lambda scratch, stack: disk.measure_random(scratch, alone(scratch, stack)),
    "fsync": lambda scratch, stack: disk.measure_fsync(scratch, alone(scratch, stack)),
    "transfer": lambda *place: transfer.measure(alone(*place)),
    "density": lambda *place: density.measure(Native(alone(*place))),
    "large": with_docker(large),
    "copies": with_docker(lambda docker, server: copies.measure(docker, Native(server))),
    "templates": with_docker(templates.measure),
    "interpreter": lambda scratch, stack: templates.measure_interpreter(scratch, alone(scratch, stack)),
    "waking": lambda *place: waking.measure(Native(alone(*place))),
    "sleepers": lambda *place: sleepers.measure(alone(*place)),
    "meters": lambda *place: meters.measure(alone(*place)),
    "network": lambda scratch, stack: network.measure(
        stack.enter_context(closing(World(scratch))), alone(scratch, stack), stack
    ),
    "opensandbox": lambda *place: opensandbox.measure(alone(*place)),
    "isolations": isolations.measure,
    "cluster": cluster.measure,
    "lag": lambda scratch, _: lag.measure(scratch),
    "saves": lambda scratch, _: saves.measure_speed(scratch),
    "return": lambda scratch, _: saves.measure_return(scratch),
    "operations": lambda scratch, _: operations.measure(scratch),
    "costs": lambda scratch, _: saves.measure_costs(scratch),
    "memory": lambda scratch, _: saves.measure_memory(scratch),
}


def main() -> None:
    require_isolation()
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        raise SystemExit(f"no such group: {', '.join(unknown)}; there are {', '.join(GROUPS)}")
    match sys.argv[1:] or list(GROUPS):
        case [name]:
            print(f"Setting up {name} on Linux {platform.release()}, {os.cpu_count()} CPUs", file=sys.stderr)
            with ExitStack() as stack:
                scratch = Path(tempfile.mkdtemp(prefix="hibernal-bench-", dir="/var/tmp"))
                stack.callback(sh, f"rm -rf --one-file-system {scratch}")
                GROUPS[name](scratch, stack)
        case names:
            # In namespaces of its own, a group meets no link or firewall rule that another has left.
            command = [str(ROOT / "scripts/isolated.sh"), sys.executable, "-m", "bench"]
            if failed := [name for name in names if subprocess.call([*command, name]) != 0]:
                raise SystemExit(f"these groups failed: {', '.join(failed)}")


main()

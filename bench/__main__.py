"""Usage: python -m bench [GROUP...]"""

import os
import platform
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from harness import BASE, require_isolation, sh
from harness.server import Server

from . import copies, density, lifecycle, sleepers, waking
from .subjects import Docker, Native, Sdk, Subject
from .timing import heading

COLUMNS = ["Docker", "Hibernal", "Times faster", "Target", "Hibernal by E2B SDK", "Failures"]


def basics(docker: Docker, server: Server) -> None:
    def subjects() -> list[Subject]:
        return [docker, Native(server), Sdk(server)]

    heading("ms, median / p95", *COLUMNS)
    lifecycle.measure_create(subjects(), "create to first output", 20)
    with server.running_with("--spares=0"):
        lifecycle.measure_create(subjects(), "the same with no spare ready", 8)
    lifecycle.measure(subjects(), "command round trip", 15, lifecycle.command)
    lifecycle.measure(subjects(), "pause", 5, lifecycle.pause)
    lifecycle.measure(subjects(), "resume from frozen to first output", 12, lifecycle.thaw)
    lifecycle.measure(subjects(), "resume from stopped to first output", 8, lifecycle.start)


def large(docker: Docker, server: Server) -> None:
    subjects: list[Subject] = [docker, Native(server), Sdk(server)]
    heading("ms, median / p95", *COLUMNS)
    lifecycle.measure(subjects, "pause with 4 GiB in use", 5, lifecycle.pause, lifecycle.FILL_MEMORY)
    lifecycle.measure(
        subjects, "resume from stopped with 10 GiB on disk", 8, lifecycle.start, lifecycle.FILL_DISK
    )


GROUPS: dict[str, Callable[[Docker, Server], None]] = {
    "basics": basics,
    "density": lambda _, server: density.measure(Native(server)),
    "large": large,
    "copies": lambda docker, server: copies.measure(docker, Native(server)),
    "waking": lambda _, server: waking.measure(Native(server)),
    "sleepers": lambda _, server: sleepers.measure(server),
}


def main() -> None:
    require_isolation()
    if unknown := set(sys.argv[1:]) - set(GROUPS):
        raise SystemExit(f"no such group: {', '.join(unknown)}; there are {', '.join(GROUPS)}")
    with ExitStack() as stack:
        scratch = Path(tempfile.mkdtemp(prefix="hibernal-bench-", dir="/var/tmp"))
        stack.callback(sh, f"rm -rf --one-file-system {scratch}")
        print("Starting Docker and Hibernal, and importing the root filesystem into both", file=sys.stderr)
        stack.callback((docker := Docker(scratch)).close)
        (server := Server(scratch / "hibernal", "--default-idle=off", "--hibernate-after=1h")).start()
        stack.callback(server.close)
        server.cli("template", "import", "base", str(BASE))
        os.sync()
        print(f"Linux {platform.release()}, {os.cpu_count()} CPUs, Docker {docker.version}")
        for name in sys.argv[1:] or GROUPS:
            GROUPS[name](docker, server)


main()

"""What a server holds in the kernel."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from . import sh, until

CGROUPS = Path("/sys/fs/cgroup")


def cgroup_roots(owner: str) -> list[Path]:
    name = f"hibernal-{owner}"
    return sorted({path.resolve() for path in [*CGROUPS.glob(name), *CGROUPS.glob(f"*/{name}")]})


def cgroups(owner: str) -> list[Path]:
    """The deepest first."""
    return [Path(path) for root in cgroup_roots(owner) for path, _, _ in os.walk(root, topdown=False)]


def sandboxes(owner: str) -> set[str]:
    """The ids that have a cgroup in any hierarchy."""
    return {path.name for root in cgroup_roots(owner) for path in root.iterdir() if path.is_dir()}


def processes(owner: str, below: str = "") -> set[int]:
    found: set[int] = set()
    for path in cgroups(owner):
        with suppress(OSError):
            found.update(map(int, (path / "cgroup.procs").read_text().split() if below in str(path) else []))
    return found - {0}


def router_links(directory: Path) -> int:
    return sh(f"nsenter --net={directory}/run/router ip -oneline link show type veth").count("\n") - 1


def inventory(scratch: Path) -> dict[str, list[str]]:
    """Everything in this namespace, and the loop devices on files below `scratch`."""
    running = sh("ps -e -o pid=,stat=,comm=").splitlines()
    return {
        "processes": [line.split()[0] for line in running if line.split()[2] not in ("ps", "bash")],
        "mounts": [line.split()[4] for line in Path("/proc/self/mountinfo").read_text().splitlines()],
        "links": [line.split()[1] for line in sh("ip -oneline link").splitlines()],
        "rules": sh("nft list ruleset").splitlines(),
        "loops": [line for line in sh("losetup --list").splitlines() if str(scratch) in line],
    }


def end_processes(owner: str) -> None:
    """A launch that was under way adds processes after the server's death, so one round is not enough."""

    def ended() -> bool:
        for pid in processes(owner):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for path in cgroups(owner):
            if (path / "freezer.state").exists():
                (path / "freezer.state").write_text("THAWED")
        return not processes(owner)

    until(ended)


def remove_cgroups(owner: str) -> None:
    def emptied() -> bool:
        end_processes(owner)
        for path in cgroups(owner):
            with suppress(OSError):
                path.rmdir()
        return not cgroups(owner)

    until(emptied)


def wipe(directory: Path, owner: str) -> None:
    """Takes from the kernel all that a dead server has left there."""
    remove_cgroups(owner)
    sh(f"""
        umount --quiet {directory}/run/router {directory}/run/criu {directory}/pool || true
        ip link delete hib{owner} 2>/dev/null || true
        nft delete table inet hibernal_{owner} 2>/dev/null || true
    """)

"""A wake from hibernation, against CRIU alone restoring the same image."""

import json
import os
import signal
import subprocess
from functools import partial
from pathlib import Path
from time import perf_counter

from harness import BINARY, MIB, kernel, sh, until
from harness.server import Box

from .subjects import Native
from .timing import alternate, heading, row

ROUNDS = 10
DEVICES = ["null", "zero", "full", "random", "urandom", "tty"]
HOLD = """exec python -S -c 'import time; heap = b"x" * {}; open("/tmp/full", "w"); time.sleep(9999)'"""


def wake(native: Native, box: Box) -> float:
    """From the request to the first output. The sandbox is hibernated before and after."""
    began = perf_counter()
    took = native.echo(box.id) - began
    box.pause("hibernated")
    until(lambda: len(box.server.subvolumes("images")) == 1)
    sh(f"sync --file-system {box.server.directory}/pool")
    return took


def bare_restore(box: Box, stage: Path) -> float:
    """Only CRIU's own run is timed, with no network, cgroup or command, on a throwaway overlay."""
    server = box.server
    (image,), (disk,), (template,) = map(server.subvolumes, ["images", "disks", "templates"])
    guest = server.directory / "guests" / json.loads((image / "hibernal.json").read_text())["guest"]
    sh(f"""cd {stage}; rm -rf upper work pid; cp -a {disk}/upper .; mkdir -p work root; cp {guest} guest
        mount -t overlay none root -o nodev,noatime,lowerdir={template}/root,upperdir=upper,workdir=work""")
    outside = {f"/dev/{name}": f"/dev/{name}" for name in DEVICES} | {
        "/dev/.hibernal/guest": f"{stage}/guest"
    }
    outside |= {str(root.parent): str(root) for root in kernel.cgroup_roots(server.owner)}
    command = [str(BINARY.with_name("criu")), "restore", "--restore-detached", f"--images-dir={image}"]
    command += [f"--work-dir={stage}", f"--root={stage}/root", f"--pidfile={stage}/pid", "--log-file=log"]
    command += ["--manage-cgroups=ignore", "--tcp-established", "--file-locks", "--empty-ns=net"]
    command += ["--network-lock=skip"]
    command += [f"--external=mnt[{inside}]:{source}" for inside, source in outside.items()]
    try:
        began = perf_counter()
        done = subprocess.run(command)
        took = perf_counter() - began
        if done.returncode != 0:
            raise RuntimeError(f"CRIU failed:\n{(stage / 'log').read_text()}")
        pid = int((stage / "pid").read_text())
        os.kill(pid, signal.SIGKILL)
        until(lambda: not Path(f"/proc/{pid}").exists())
    finally:
        sh(f"umount {stage}/root")
    return took


def measure(native: Native) -> None:
    server, stage = native.server, Path("/run/bare")
    stage.mkdir(mode=0o755)
    heading("ms, median / p95", "CRIU alone", "Wake to first output", "Ratio", "Target", "Failures")
    with server.running_with("--spares=0"):
        native = Native(server)
        for mebibytes in [0, 256, 1024]:
            until(lambda: not server.subvolumes("disks"))
            box = server.create(memory_bytes=2048 * MIB)
            box.spawn(HOLD.format(mebibytes * MIB))
            box.out("until [ -e /tmp/full ]; do sleep 0.1; done")
            box.pause("hibernated")
            bare, ours = alternate([partial(bare_restore, box, stage), partial(wake, native, box)], ROUNDS)
            row(
                f"{mebibytes} MiB of heap",
                bare,
                ours,
                f"{ours.median / bare.median:.2f}",
                1.25,
                bare.failures + ours.failures,
            )
            box.remove(purge=True)

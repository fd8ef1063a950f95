"""gVisor and microVMs, against their own programs alone and against containers."""

import json
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from subprocess import PIPE
from threading import Timer
from time import perf_counter, sleep

from harness import BASE, ROOT, sh, until
from harness.isolations import FLAGS, RUNSC, VM_KERNEL
from harness.server import Box, Server

from . import lifecycle
from .subjects import ECHO, Native, expect
from .timing import Samples, Trial, alternate, heading, row

ROUNDS = {"gvisor": 30, "microvm": 10}
STARTS = 200
IDLE_SECONDS = 10
# In seconds. Once in a long while an emulated kernel hangs in its boot.
PATIENCE = 30


def tell(process: subprocess.Popen[bytes], data: bytes) -> None:
    assert process.stdin
    process.stdin.write(data)
    process.stdin.flush()


def first_output(command: list[str], wanted: bytes, given: bytes = b"") -> float:
    began = perf_counter()
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE) as process:
        (watchdog := Timer(PATIENCE, process.kill)).start()
        try:
            tell(process, given)
            found = next((line.strip() for line in process.stdout or [] if wanted in line), None)
            took = perf_counter() - began
            process.communicate()
        finally:
            watchdog.cancel()
    expect(found, wanted)
    return took


class Runsc:
    """With the same root, and with no network or cgroups to set up."""

    def __init__(self, scratch: Path) -> None:
        self.home = scratch / "runsc"
        sh(f"mkdir -p {self.home}/root; tar -xf {BASE} -C {self.home}/root")

    def runsc(self, *arguments: str) -> list[str]:
        flags = [f"--root={self.home}/state", "--network=none", "--ignore-cgroups", "--overlay2=none"]
        return [str(RUNSC), *flags, *arguments, "bare"]

    def command(self, argv: list[str], *verb: str) -> list[str]:
        process = {"user": {"uid": 0, "gid": 0}, "args": argv, "cwd": "/"}
        spec = {"ociVersion": "1.0.2", "root": {"path": "root"}, "process": process}
        (self.home / "config.json").write_text(json.dumps(spec))
        return self.runsc(*(verb or ["run"]), f"--bundle={self.home}")

    def clear(self) -> None:
        subprocess.run(self.runsc("delete", "--force"), check=True)

    def greeting(self, command: list[str], given: bytes = b"") -> float:
        try:
            return first_output(command, b"hello", given)
        finally:
            self.clear()

    def start(self) -> float:
        return self.greeting(self.command(ECHO))

    def restorer(self) -> Trial:
        """Restores a `cat`, which has only to pass on the line that it finds waiting."""
        image = f"--image-path={self.home}/image"
        with subprocess.Popen(self.command(["/bin/cat"]), stdin=PIPE, stdout=PIPE) as cat:
            tell(cat, b"ready\n")
            expect(cat.stdout and cat.stdout.readline(), b"ready\n")
            subprocess.run(self.runsc("checkpoint", "--compression=none", image), check=True)
        self.clear()
        return lambda: self.greeting(self.command(["/bin/cat"], "restore", image), b"hello\n")

    def process(self) -> float:
        """What it takes a shell that is running to start the command and wait for it."""
        loop = f"for n in {{1..{STARTS}}}; do {' '.join(ECHO)}; done >/dev/null"
        script = f"began=$EPOCHREALTIME; {loop}; echo $began $EPOCHREALTIME"
        began, ended = map(float, subprocess.check_output(self.command(["/bin/bash", "-c", script])).split())
        return (ended - began) / STARTS


def bare_qemu(scratch: Path) -> Trial:
    """The same kernel and size, with no device, and with BusyBox as its first and only program."""
    home = Path(tempfile.mkdtemp(dir=scratch))
    busybox = ROOT / "target/busybox"
    sh(f"cd {home}; cp {busybox} echo; echo echo | {busybox} cpio -o -H newc >initramfs 2>/dev/null")
    khz = int(float(sh("grep -m 1 'cpu MHz' /proc/cpuinfo").split(":")[1]) * 1000)
    arguments = (
        "console=ttyS0 loglevel=0 panic=-1 reboot=t pci=off tsc=reliable no_timer_check mitigations=off"
    )
    arguments += f" cryptomgr.notests i8042.nokbd i8042.noaux tsc_early_khz={khz} rdinit=/echo -- hello"
    machine = "-machine microvm,rtc=on -accel tcg -cpu max,la57=off -smp 2 -m 1024 -nodefaults -no-reboot"
    command = f"qemu-system-x86_64 {machine} -display none -serial stdio -kernel {VM_KERNEL}".split()
    return partial(first_output, [*command, "-initrd", f"{home}/initramfs", "-append", arguments], b"hello")


def create(native: Native, settle: Callable[[], object], **fields: str) -> float:
    settle()
    began = perf_counter()
    id = str(native.http.call("POST", "/api/sandboxes", fields)["id"])
    try:
        return native.echo(id) - began
    finally:
        native.remove(id)
        settle()


def await_spares(server: Server, count: int) -> None:
    until(lambda: server.call("GET", "status")["spares"] == count)


def idle_percent(server: Server, box: Box) -> float:
    def used() -> float:
        report = server.call("GET", "usage", params={"sandbox": box.id})
        return float(report["total"]["usage"]["cpu_used_seconds"])

    before = used()
    sleep(IDLE_SECONDS)
    return 100 * (used() - before) / IDLE_SECONDS


def ratio(slower: Samples, faster: Samples) -> str:
    return f"{slower.median / faster.median:.1f}"


def measure(scratch: Path, stack: ExitStack) -> None:
    (server := Server(scratch / "hibernal", *FLAGS, "--default-idle=off", "--hibernate-after=1h")).start()
    stack.callback(server.close)
    server.cli("template", "import", "base", str(BASE))
    native, runsc, boxes = Native(server), Runsc(scratch), [server.create()]

    heading(
        "Create to first output, ms",
        "Bare",
        "From a spare",
        "Times faster",
        "From a memory snapshot",
        "Times faster",
        "Failures",
    )
    peers = {"gvisor": [runsc.start, runsc.restorer()], "microvm": [bare_qemu(scratch)]}
    for index, (isolation, (bare, *restorers)) in enumerate(peers.items()):
        boxes.append(box := server.create(isolation=isolation))
        native.echo(box.id)
        # No spare boots while anything is timed.
        settle = partial(await_spares, server, 6 + 2 * index)
        trials: list[Trial] = [
            bare,
            partial(create, native, settle, isolation=isolation),
            partial(create, native, settle, template=box.snapshot()),
            *restorers,
        ]
        settle()
        cold, spare, copy, *floors = results = alternate(trials, ROUNDS[isolation])
        failures = sum(samples.failures for samples in results)
        row(isolation, cold, spare, ratio(cold, spare), copy, ratio(cold, copy), failures)
        for floor in floors:
            row("a bare restore", "", "", "", floor, ratio(cold, floor), floor.failures)

    heading("ms", "container", "gvisor", "microvm", "Failures")
    for name, trial in [("pause", lifecycle.pause), ("command round trip", lifecycle.command)]:
        results = alternate([partial(trial, native, box.id) for box in boxes], lifecycle.ROUNDS)
        row(name, *results, sum(samples.failures for samples in results))
    row("idle, % of a core", *(f"{idle_percent(server, box):.1f}" for box in boxes), "")
    print(f"\nBare runsc starts a process in {alternate([runsc.process], 5)[0]} ms.")

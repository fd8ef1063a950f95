"""The programs that give a sandbox a kernel of its own."""

from pathlib import Path

from . import ROOT, kernel
from .server import Box

ISOLATIONS = ["container", "gvisor", "microvm"]
RUNSC = ROOT / "target/isolations/usr/bin/runsc"
VM_KERNEL = ROOT / "target/isolations/vmlinuz"
FLAGS = (f"--runsc={RUNSC}", f"--vm-kernel={VM_KERNEL}", "--emulate-vms")


def host_processes(box: Box) -> dict[int, dict[str, str]]:
    """The status of each that the sandbox has on the host."""
    lines = {
        pid: Path(f"/proc/{pid}/status").read_text() for pid in kernel.processes(box.server.owner, box.id)
    }
    return {
        pid: {name: value.strip() for name, _, value in (line.partition(":") for line in text.splitlines())}
        for pid, text in lines.items()
    }

"""A Debian with systemd in an emulated VM, on which the package is installed. It is driven from outside."""

import re
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx

from . import BINARY, ROOT, free_port, sh, until
from .s3 import Bucket, Gateway, Mock, credentials
from .server import KEY, Server

LAB = ROOT / "target/lab"
#: How the VM reaches this namespace's loopback.
OUTSIDE = "203.0.113.2"
PATIENCE = 600


class Machine(Server):
    def __init__(self, directory: Path, has_device: bool) -> None:
        super().__init__(directory)
        self.http.timeout = httpx.Timeout(PATIENCE)
        self.has_device, self.shell_port, self.backend = has_device, free_port(), Mock()
        self.bucket, self.gateway = Bucket(self.backend), Gateway(self.backend)
        sh(f"""cd {directory}; cp --sparse=always {LAB}/debian.img root.img
            truncate --size 4G pool.img; mkfs.btrfs --quiet pool.img >/dev/null
            for file in hibernal.deb hibernal.tar.gz; do
                debugfs -w -R "write {BINARY.parent}/$file $file" root.img &>/dev/null
            done""")

    def power_on(self) -> None:
        # Measuring the emulated clock can hang the boot. It ticks as the host's does.
        mhz = float(re.findall(r"cpu MHz\s*: (.*)", Path("/proc/cpuinfo").read_text())[0])
        options = "console=ttyS0 quiet oops=panic panic=-1 norandmaps mitigations=off cryptomgr.notests"
        options += f" init_on_alloc=0 tsc=reliable tsc_early_khz={1000 * mhz:.0f}"
        ports = f"hostfwd=tcp:127.0.0.1:{self.port}-:8700,hostfwd=tcp:127.0.0.1:{self.shell_port}-:2222"
        command = f"""qemu-system-x86_64 -nodefaults -no-user-config -display none -no-reboot -machine q35
            -accel tcg,thread=single -cpu Nehalem -smp 2 -m 2G -device virtio-rng-pci -serial file:{self.log}
            -kernel {LAB}/kernel/vmlinuz -initrd {LAB}/debian.initramfs
            -nic user,model=virtio-net-pci,ipv6=off,net=203.0.113.0/24,{ports}""".split()
        for disk in ["root", "pool"]:
            command += ["-drive", f"file={self.directory}/{disk}.img,format=raw,if=virtio,cache=unsafe"]
        self.process = subprocess.Popen([*command, "-append", options])

        def answers() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"the VM has ended:\n{self.log.read_text()[-3000:]}")
            with suppress(OSError, RuntimeError):
                return self.shell("true", 3) == ""
            return False

        until(answers, PATIENCE)

    def shell(self, script: str, seconds: float = PATIENCE) -> str:
        """As root."""
        with socket.create_connection(("127.0.0.1", self.shell_port), seconds) as line:
            line.sendall(f"(set -e\n{script}\n) </dev/null 2>&1; echo $?; exit\n".encode())
            *output, code = line.makefile().read().splitlines() or [""]
        if code != "0":
            raise RuntimeError("\n".join([f"{script!r} failed:", *output]))
        return "\n".join(output)

    def install(self, template: Path) -> None:
        self.shell("dpkg --unpack /hibernal.deb")
        self.configure()
        self.shell("dpkg --configure hibernal; systemctl is-active hibernal")
        self.cli("template", "import", "base", str(template))

    def configure(self) -> None:
        """By a drop-in, so that the package's own files stay as they are."""
        variables = credentials(self.gateway.server_port, OUTSIDE) | {
            "HIBERNAL_API_KEY": KEY,
            "HIBERNAL_LISTEN": "0.0.0.0:8700",
            "HIBERNAL_STORE": self.bucket.url,
            "HIBERNAL_SPARES": "0",
            "HIBERNAL_HIBERNATE_AFTER": "1h",
        }
        variables |= (
            {"HIBERNAL_POOL_DEVICE": "/dev/vdb"} if self.has_device else {"HIBERNAL_POOL_MAX": "4GiB"}
        )
        lines = " ".join(f"Environment={name}={value}" for name, value in variables.items())
        place = "/etc/systemd/system/hibernal.service.d"
        self.shell(f"mkdir -p {place}; printf '%s\\n' [Service] {lines} >{place}/lab.conf")

    def boot(self) -> None:
        self.power_on()
        self.shell("systemctl is-system-running --wait || true; systemctl is-active hibernal")

    def shut_down(self) -> None:
        with suppress(OSError, RuntimeError):
            self.shell("systemctl poweroff")
        self.process.wait(PATIENCE)

    def journal(self) -> str:
        return self.shell("journalctl --boot --no-pager --output cat --unit hibernal")

    def complaints(self) -> list[str]:
        """Since the last boot."""
        return [line for line in self.journal().splitlines() if " ERROR " in line or "panicked" in line]

    def close(self) -> None:
        self.kill()
        self.gateway.close()

"""What is measured. Each `echo` returns the moment at which the command's first output arrived."""

import json
import os
import subprocess
import time
from pathlib import Path
from typing import Protocol

from e2b import Sandbox

from harness import BASE, GIB, ROOT, sh, until
from harness.server import Box, Server

from .thin import Thin

ECHO = ["/bin/echo", "hello"]
WORKSHOP = ROOT / "target/workshop.tar"


class Subject(Protocol):
    name: str

    def create(self, large: bool = False) -> str: ...
    def echo(self, id: str) -> float: ...
    def shell(self, id: str, script: str) -> None: ...
    def pause(self, id: str) -> None: ...
    def thaw(self, id: str) -> None: ...
    def stop(self, id: str) -> None: ...
    def start(self, id: str) -> None: ...
    def remove(self, id: str) -> None: ...


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise RuntimeError(f"expected {wanted!r}, got {found!r}")


class Docker:
    name = "Docker"

    def __init__(self, scratch: Path) -> None:
        home, programs = scratch / "docker", ROOT / "target/docker/usr"
        home.mkdir()
        (home / "daemon.json").write_text("{}")
        # dockerd and containerd keep sockets and keys at fixed paths, which are not theirs to touch here.
        self.covered = ["/run", "/etc"] + ([] if ROOT.is_relative_to("/opt") else ["/opt"])
        sh(f"mount -t tmpfs none /run; mkdir {home}/up {home}/work")
        sh(f"mount -t overlay none -o lowerdir=/etc,upperdir={home}/up,workdir={home}/work /etc")
        sh("mount -t tmpfs none /opt" if "/opt" in self.covered else "")
        flags = [
            f"--host=unix://{home}/socket",
            f"--data-root={home}/data",
            f"--config-file={home}/daemon.json",
        ]
        flags += [f"--cgroup-parent=/{scratch.name}", "--exec-opt=native.cgroupdriver=cgroupfs"]
        flags += ["--storage-driver=overlay2"]
        self.env = os.environ | {"PATH": f"{programs}/bin:{programs}/sbin:{os.environ['PATH']}"}
        self.scratch = scratch
        with (home / "log").open("w") as log:
            self.daemon = subprocess.Popen(["dockerd", *flags], env=self.env, stdout=log, stderr=log)
        until(lambda: "API listen on" in (home / "log").read_text() or self.daemon.poll() is not None)
        if self.daemon.poll() is not None:
            raise RuntimeError(f"dockerd did not start:\n{(home / 'log').read_text()[-3000:]}")
        self.http = Thin(str(home / "socket"), {})
        self.version: str = self.http.call("GET", "/version")["Version"]
        self.cli("import", str(BASE), "base")

    def cli(self, *arguments: str) -> None:
        command = ["docker", f"--host=unix://{self.scratch}/docker/socket", *arguments]
        subprocess.run(command, env=self.env, check=True, stdout=subprocess.DEVNULL)

    def close(self) -> None:
        # dockerd may have closed it while it was idle.
        self.http.connection.close()
        for container in self.http.call("GET", "/containers/json?all=true"):
            self.remove(container["Id"])
        self.daemon.terminate()
        self.daemon.wait()
        sh(f"find /sys/fs/cgroup -depth -type d -path '*/{self.scratch.name}*' -delete")
        sh(f"umount --lazy {' '.join(self.covered)}")

    def create(self, large: bool = False, image: str = "base") -> str:
        limits = {"Memory": (5 if large else 1) * GIB, "PidsLimit": 4096}
        body = {"Image": image, "Cmd": ["sleep", "infinity"], "User": "user", "HostConfig": limits}
        id = str(self.http.call("POST", "/containers/create", body)["Id"])
        self.start(id)
        return id

    def _exec(self, id: str, argv: list[str]) -> tuple[bytes, float]:
        made = self.http.call("POST", f"/containers/{id}/exec", {"Cmd": argv, "AttachStdout": True})
        with self.http.open("POST", f"/exec/{made['Id']}/start", {}) as stream:
            first = stream.read(int.from_bytes(stream.read(8)[4:], "big"))
            arrived = time.perf_counter()
            stream.read()
        return first, arrived

    def echo(self, id: str) -> float:
        first, arrived = self._exec(id, ECHO)
        expect(first, b"hello\n")
        return arrived

    def shell(self, id: str, script: str) -> None:
        expect(self._exec(id, ["sh", "-c", f"{script} && echo done"])[0], b"done\n")

    def pause(self, id: str) -> None:
        self.http.call("POST", f"/containers/{id}/pause")

    def thaw(self, id: str) -> None:
        self.http.call("POST", f"/containers/{id}/unpause")

    def stop(self, id: str) -> None:
        self.http.call("POST", f"/containers/{id}/stop?t=0")

    def start(self, id: str) -> None:
        self.http.call("POST", f"/containers/{id}/start")

    def remove(self, id: str) -> None:
        self.http.call("DELETE", f"/containers/{id}?force=true")


class Native:
    name = "Hibernal"

    def __init__(self, server: Server) -> None:
        self.server = server
        self.http = Thin((server.http.base_url.host, server.port), {"Authorization": f"Bearer {server.key}"})

    def create(self, large: bool = False) -> str:
        sizes = {"memory_bytes": 5 * GIB, "disk_bytes": 12 * GIB} if large else {}
        return str(self.http.call("POST", "/api/sandboxes", sizes)["id"])

    def echo(self, id: str) -> float:
        with self.http.open("POST", f"/api/sandboxes/{id}/commands", {"argv": ECHO}) as stream:
            stream.readline()
            first = json.loads(stream.readline())
            arrived = time.perf_counter()
            stream.read()
        expect(first.get("text"), "hello\n")
        return arrived

    def shell(self, id: str, script: str) -> None:
        Box(self.server, id).out(script)

    def pause(self, id: str) -> None:
        self.http.call("POST", f"/api/sandboxes/{id}/pause", {})

    def thaw(self, id: str) -> None:
        self.http.call("POST", f"/api/sandboxes/{id}/resume", {})

    def stop(self, id: str) -> None:
        self.http.call("POST", f"/api/sandboxes/{id}/pause", {"to": "stopped"})

    start = thaw

    def remove(self, id: str) -> None:
        self.http.call("DELETE", f"/api/sandboxes/{id}?purge=true")


class Sdk:
    name = "E2B SDK"

    def __init__(self, server: Server) -> None:
        os.environ.update({name: value for name, value in server.env.items() if name.startswith("E2B_")})
        self.server = server
        self.sandboxes: dict[str, Sandbox] = {}

    def create(self, large: bool = False) -> str:
        sandbox = Sandbox.create(timeout=3600)
        self.sandboxes[sandbox.sandbox_id] = sandbox
        if large:
            sizes = {"memory_bytes": 5 * GIB, "disk_bytes": 12 * GIB}
            Box(self.server, sandbox.sandbox_id).call("POST", "resize", json=sizes)
        return sandbox.sandbox_id

    def echo(self, id: str) -> float:
        arrivals: list[float] = []
        result = self.sandboxes[id].commands.run(
            " ".join(ECHO), on_stdout=lambda _: arrivals.append(time.perf_counter())
        )
        expect(result.stdout, "hello\n")
        return arrivals[0]

    def shell(self, id: str, script: str) -> None:
        Box(self.server, id).out(script)

    def pause(self, id: str) -> None:
        self.sandboxes[id].pause()

    def thaw(self, id: str) -> None:
        self.sandboxes[id].connect(timeout=3600)

    def stop(self, id: str) -> None:
        self.sandboxes[id].pause(keep_memory=False)

    start = thaw

    def remove(self, id: str) -> None:
        Box(self.server, id).remove(purge=True)

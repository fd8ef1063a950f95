"""A Hibernal server as a child process, and a client of its native API."""

import base64
import builtins
import copy
import json
import os
import signal
import sqlite3
import subprocess
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import httpx

from . import BINARY, free_port, kernel, sh, until

KEY = "e2b_" + "5a" * 20


class Refused(Exception):
    def __init__(self, problem: dict[str, Any]) -> None:
        super().__init__(f"{problem['code']}: {problem['detail']}")
        self.status: int = problem["status"]
        self.code: str = problem["code"]


def checked(response: httpx.Response) -> httpx.Response:
    if response.is_error:
        response.read()
        raise Refused(response.json())
    return response


@dataclass
class Result:
    stdout: bytes = b""
    stderr: bytes = b""
    code: int | None = None
    reason: str = ""
    retry: str | None = None


class Server:
    #: Where it is set, this makes a database for each new data directory.
    new_catalog: ClassVar[Callable[[], str] | None] = None
    command: ClassVar[tuple[str, ...]] = ("serve",)

    def __init__(self, directory: Path, *flags: str) -> None:
        self.directory = directory
        self.flags = flags
        self.log = directory.with_suffix(".log")
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {KEY}"}, timeout=120)
        self.key = KEY
        self.variables: dict[str, str] = {}
        self.program = BINARY
        self.wrapper: list[str] = []
        self.process: subprocess.Popen[bytes]

    def with_key(self, key: str) -> "Server":
        """Another client of the same server."""
        other = copy.copy(self)
        other.key = key
        other.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {key}"}, timeout=120)
        return other

    def launch(self, *flags: str, crash_at: str = "") -> None:
        """Returns as soon as the server answers, or has crashed as it was asked to."""
        command = [
            *self.wrapper,
            str(self.program),
            *self.command,
            f"--data-dir={self.directory}",
            f"--listen=127.0.0.1:{self.port}",
        ]
        env = os.environ | {"HIBERNAL_API_KEY": KEY, "HIBERNAL_CRASH_AT": crash_at} | self.variables
        if Server.new_catalog and not (self.directory / "lock").exists():
            self.directory.mkdir(exist_ok=True)
            (self.directory / "lock").write_text(Server.new_catalog())
        env = {"HIBERNAL_CATALOG": self.catalog} | env
        with self.log.open("ab") as log:
            self.process = subprocess.Popen([*command, *self.flags, *flags], env=env, stderr=log)
        until(lambda: self._is_up(may_crash=bool(crash_at)), 120)

    def start(self, *flags: str, crash_at: str = "") -> None:
        self.launch(*flags, crash_at=crash_at)
        # This waits for the trial dump and restore, whose container a test would otherwise meet.
        with suppress(httpx.TransportError):
            self.call("GET", "status")

    def _is_up(self, may_crash: bool) -> bool:
        if (status := self.process.poll()) is not None:
            if may_crash and status == -signal.SIGKILL:
                return True
            raise RuntimeError(f"the server ended:\n{self.log.read_text()[-2000:]}")
        try:
            return self.http.get("/health").is_success
        except httpx.TransportError:
            return False

    def stop(self) -> None:
        self.process.terminate()
        if self.process.wait(120) != 0:
            raise RuntimeError(f"the server did not end cleanly:\n{self.log.read_text()[-2000:]}")

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def restart(self, *flags: str, crash_at: str = "") -> None:
        self.kill()
        self.start(*flags, crash_at=crash_at)

    @contextmanager
    def running_with(self, *flags: str) -> Iterator[None]:
        self.restart(*flags)
        try:
            yield
        finally:
            self.restart()

    def reboot(self) -> None:
        """All that a reboot does to the server's own state, without one."""
        self.kill()
        kernel.wipe(self.directory, self.owner)
        self.sql("UPDATE nodes SET boot_id = 'an earlier boot'")
        self.start()

    @property
    def catalog(self) -> str:
        """What `new_catalog` has given, if anything. It is kept in a file that the server never reads."""
        return (self.directory / "lock").read_text() if Server.new_catalog else ""

    def sql(self, statement: str) -> list[Any]:
        if self.catalog:
            # Importing it is slow under emulation.
            from .postgres import run

            return run(self.catalog, statement)
        with closing(sqlite3.connect(self.directory / "catalog.db")) as catalog, catalog:
            return catalog.execute(statement).fetchall()

    def stored(self) -> bytes:
        """All that the catalog holds."""
        if self.catalog:
            tables = self.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
            return repr([self.sql(f"SELECT * FROM {table}") for (table,) in tables]).encode()
        return b"".join(path.read_bytes() for path in self.directory.glob("catalog.db*"))

    def close(self) -> None:
        """Removes every sandbox and ends the server."""
        try:
            if self.process.poll() is not None:
                self.start()
            self.purge_all()
            self.stop()
        except BaseException:
            self.process.send_signal(signal.SIGKILL)
            kernel.wipe(self.directory, self.owner)
            raise

    @property
    def owner(self) -> str:
        """The name that the server gives to its kernel objects."""
        return (self.directory / "run/owner").read_text().strip()

    @property
    def env(self) -> dict[str, str]:
        lines = self.cli("env").stdout.decode().splitlines()
        return dict(line.removeprefix("export ").split("=", 1) for line in lines)

    def cli(
        self, *arguments: str, check: bool = True, input: bytes = b""
    ) -> subprocess.CompletedProcess[bytes]:
        env = os.environ | {"HIBERNAL_URL": self.url, "HIBERNAL_API_KEY": self.key, "E2B_API_KEY": KEY}
        done = subprocess.run([BINARY, *arguments], env=env, input=input, capture_output=True)
        if check and done.returncode != 0:
            raise RuntimeError(f"hibernal {arguments} failed: {done.stderr.decode()}")
        return done

    def call(self, method: str, path: str, **options: Any) -> Any:
        response = checked(self.http.request(method, f"/api/{path}", **options))
        return response.json() if response.content else None

    def create(self, **fields: Any) -> "Box":
        return Box(self, self.call("POST", "sandboxes", json=fields)["id"])

    def list(self, **query: Any) -> list[dict[str, Any]]:
        return list(self.call("GET", "sandboxes", params={"limit": 1000} | query)["sandboxes"])

    def purge_all(self) -> None:
        while found := self.call("GET", "snapshots")["snapshots"]:
            for snapshot in found:
                self.http.delete(f"/api/snapshots/{snapshot['id']}")
        while found := self.list(state="running,frozen,hibernated,stopped,archived,removed"):
            for sandbox in found:
                self.http.delete(f"/api/sandboxes/{sandbox['id']}?purge=true")
        for volume in self.call("GET", "volumes"):
            self.call("DELETE", f"volumes/{volume['id']}")

    def subvolumes(self, kind: str) -> "builtins.list[Path]":
        return sorted((self.directory / "pool" / kind).iterdir())

    def next_subvolume(self) -> int:
        """btrfs numbers subvolumes in turn, so this counts all that were ever made, its own included."""
        path = self.directory / "pool/counter"
        script = f"btrfs -q subvolume create {path}; btrfs inspect-internal rootid {path}"
        return int(sh(f"{script}; btrfs -q subvolume delete {path}"))

    def peak_memory(self) -> int:
        """Since the last call."""
        proc = Path(f"/proc/{self.process.pid}")
        peak = int((proc / "status").read_text().split("VmHWM:")[1].split()[0]) * 1024
        (proc / "clear_refs").write_text("5")
        return peak


@dataclass
class Box:
    """A sandbox, through the native API."""

    server: Server
    id: str

    def call(self, method: str, path: str, **options: Any) -> Any:
        return self.server.call(method, f"sandboxes/{self.id}/{path}".rstrip("/"), **options)

    def info(self) -> dict[str, Any]:
        return dict(self.call("GET", ""))

    def state(self) -> tuple[str, str]:
        info = self.info()
        return info["state"], info["reason"]

    def events(self) -> list[str]:
        return [event["kind"] for event in self.call("GET", "events", params={"limit": 1000})]

    def pause(self, to: str = "frozen") -> None:
        self.call("POST", "pause", json={"to": to})

    def resume(self) -> None:
        self.call("POST", "resume")

    def snapshot(self, **fields: Any) -> str:
        return str(self.call("POST", "snapshots", json=fields)["id"])

    def fork(self, **fields: Any) -> "list[Box]":
        forks = self.call("POST", "fork", json=fields)
        if forks["errors"]:
            raise Refused(forks["errors"][0])
        return [Box(self.server, fork["id"]) for fork in forks["sandboxes"]]

    def save(self) -> str:
        return str(self.call("POST", "saves")["id"])

    def history(self) -> list[str]:
        """Newest first."""
        return [save["id"] for save in self.call("GET", "saves")]

    def roll_back(self, point: str) -> str:
        return str(self.call("POST", "rollback", json={"to": point})["undo"]["id"])

    def remove(self, purge: bool = False) -> None:
        self.call("DELETE", "", params={"purge": purge})

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[Iterator[dict[str, Any]]]:
        with self.server.http.stream(method, f"/api/sandboxes/{self.id}/{path}", **options) as response:
            # Only "\n" ends a line, whereas iter_lines also splits at U+2028 and the like.
            yield map(json.loads, split_lines(checked(response).iter_bytes()))

    def collect(self, method: str, path: str, **options: Any) -> Result:
        result = Result()
        with self.stream(method, path, **options) as lines:
            for line in lines:
                data = line.get("text", "").encode() + base64.b64decode(line.get("base64", ""))
                match line["type"]:
                    case "started":
                        result.retry = line.get("retry")
                    case "stdout" | "terminal":
                        result.stdout += data
                    case "stderr":
                        result.stderr += data
                    case "exited":
                        result.code, result.reason = line["code"], line["reason"]
                    case "error":
                        raise Refused(line)
        return result

    def run(self, script: str, **fields: Any) -> Result:
        return self.collect("POST", "commands", json={"argv": ["sh", "-c", script]} | fields)

    def out(self, script: str, **fields: Any) -> str:
        """The output of a script that has to succeed."""
        result = self.run(script, **fields)
        if result.code != 0:
            raise RuntimeError(f"{script!r} failed: {result}")
        return result.stdout.decode().rstrip("\n")

    def spawn(self, script: str, **fields: Any) -> str:
        body = {"argv": ["sh", "-c", script], "detach": True} | fields
        return str(self.call("POST", "commands", json=body)["id"])

    def output(self, command: str, **query: Any) -> Result:
        return self.collect("GET", f"commands/{command}/output", params=query)

    def write(self, path: str, content: Any) -> None:
        self.call("PUT", "files", params={"path": path}, content=content)

    def read(self, path: str) -> bytes:
        return checked(self.server.http.get(f"/api/sandboxes/{self.id}/files", params={"path": path})).content

    def boot_id(self) -> str:
        return self.out("cat /proc/sys/kernel/random/boot_id")

    def await_port(self, port: int) -> None:
        until(lambda: self.out(f"ss -Hltn sport = {port}"))


def split_lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines

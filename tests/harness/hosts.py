"""Servers that share a store, each standing for a machine."""

import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from . import kernel, until
from .s3 import Bucket, Gateway, Minio, Mock, credentials
from .server import Box, Server

SURVEY = Path(__file__).with_name("survey.py").read_text()


class Host(Server):
    def __init__(self, directory: Path, backend: Mock | Minio, *flags: str) -> None:
        super().__init__(directory, "--spares=0", *flags)
        self.gateway = Gateway(backend)
        self.variables = credentials(self.gateway.server_port)

    def destroy(self) -> None:
        """The server, its sandboxes and its data directory."""
        self.kill()
        self.gateway.close()
        self.wipe()

    def wipe(self) -> None:
        if self.directory.exists():
            kernel.wipe(self.directory, self.owner)
            shutil.rmtree(self.directory)

    def report(self, *arguments: str, check: bool = True) -> dict[str, Any]:
        return dict(json.loads(self.cli(*arguments, "--json", check=check).stdout))

    def store(self) -> dict[str, Any]:
        return dict(self.call("GET", "status")["store"])

    def settle(self) -> None:
        until(lambda: self.store()["unsaved"] == 0)

    def adopt(self, box: Box) -> Box:
        return Box(self, box.id)


class Hosts:
    #: A small pool is quicker to make.
    flags: tuple[str, ...] = ("--pool-max=2GiB",)

    def __init__(self, scratch: Path, backend: Mock | Minio, root: Path) -> None:
        self.scratch, self.backend, self.root = scratch, backend, root
        self.bucket = Bucket(backend)
        self.all: list[Host] = []

    def empty(self, *flags: str, store: str = "", **variables: str) -> Host:
        directory = Path(tempfile.mkdtemp(dir=self.scratch))
        host = Host(directory, self.backend, f"--store={store or self.bucket.url}", *self.flags, *flags)
        self.all.append(host)
        host.variables |= variables
        if key := variables.get("HIBERNAL_API_KEY"):
            host.http.headers["Authorization"] = f"Bearer {key}"
        host.start()
        return host

    def first(self, *flags: str, store: str = "") -> Host:
        """With a base template, which is saved."""
        host = self.empty(*flags, store=store)
        host.cli("template", "import", "base", str(self.root))
        host.settle()
        return host

    def replace(self, lost: Host, *flags: str, store: str = "") -> Host:
        """Destroys a host, and recovers on a new one with its master key."""
        key = (lost.directory / "master.key").read_text()
        lost.destroy()
        host = self.empty(*flags, store=store, HIBERNAL_MASTER_KEY=key)
        host.cli("recover")
        return host

    def close(self) -> None:
        for host in self.all:
            host.destroy()
        lines = [line for host in self.all for line in host.log.read_text().splitlines()]
        if faults := [line for line in lines if " ERROR " in line or "panicked" in line]:
            raise AssertionError(faults)


def survey(box: Box, *tops: str) -> dict[str, Any]:
    """All that can be seen of the files from inside."""
    return dict(json.loads(box.out(f'python -S -c "$CODE" {" ".join(tops)}', env={"CODE": SURVEY})))

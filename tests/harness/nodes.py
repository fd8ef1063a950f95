"""Nodes as plain processes. Each reaches the API server and PostgreSQL by a wire that can be cut."""

import os
import select
import signal
import socket
import socketserver
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import free_port, kernel, until
from .hosts import Host, Hosts
from .kubernetes import ControlPlane
from .postgres import Postgres, run
from .server import Box
from .web import Threaded
from .world import World

MASTER_KEY = "v1:" + "7" * 64
#: In seconds.
LEASE = 8


class Wire(Threaded):
    def __init__(self, target: int) -> None:
        super().__init__(("127.0.0.1", 0), Carrier)
        self.target, self.port, self.is_cut = target, int(self.server_address[1]), False
        World.serve(self)


class Carrier(socketserver.BaseRequestHandler):
    server: Wire

    def handle(self) -> None:
        with socket.create_connection(("127.0.0.1", self.server.target)) as far:
            other = {self.request: far, far: self.request}
            for end in other:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self.server.is_cut:
                for end in select.select(list(other), [], [], 0.1)[0]:
                    if not (data := end.recv(1 << 16)) or self.server.is_cut:
                        return
                    other[end].sendall(data)


class Node(Host):
    command = ("supervise", "serve")

    def __init__(self, cluster: "Cluster", directory: Path, *flags: str) -> None:
        hosts, self.node_port = cluster.hosts, free_port()
        own = [f"--cluster={cluster.name}", "--node-ip=127.0.0.1", f"--node-port={self.node_port}"]
        own.append("--default-memory=64MiB")
        super().__init__(directory, hosts.backend, f"--store={hosts.bucket.url}", *hosts.flags, *own, *flags)
        self.to_kubernetes, self.to_catalog = Wire(cluster.kubernetes.port), Wire(cluster.postgres.port)
        self.variables |= {
            "HIBERNAL_MASTER_KEY": MASTER_KEY,
            "HIBERNAL_LEASE": f"{LEASE}s",
            "HIBERNAL_CATALOG": cluster.catalog.replace(
                f":{cluster.postgres.port}/", f":{self.to_catalog.port}/"
            ),
            "KUBECONFIG": str(cluster.kubernetes.config_for(self.to_kubernetes.port)),
        }

    @property
    def id(self) -> str:
        return (self.directory / "node").read_text().strip()

    def servers(self) -> list[int]:
        """The supervisor's child, unless it is between two."""
        children = Path(f"/proc/{self.process.pid}/task/{self.process.pid}/children").read_text().split()
        found = []
        for pid in children:
            with suppress(OSError):
                found += [int(pid)] if b"\0serve\0" in Path(f"/proc/{pid}/cmdline").read_bytes() else []
        return found

    def crash(self) -> None:
        """Returns once the server has let go of all that it held."""
        for server in map(os.pidfd_open, self.servers()):
            signal.pidfd_send_signal(server, signal.SIGKILL)
            select.select([server], [], [])
            os.close(server)

    def kill(self) -> None:
        """With all that it runs, as when its pod ends. Its data directory stays."""
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)
            self.crash()
            super().kill()
            kernel.wipe(self.directory, self.owner)

    def cut(self, is_cut: bool = True) -> None:
        """From Kubernetes, the catalog and the store. Its clients still reach it."""
        self.to_kubernetes.is_cut = self.to_catalog.is_cut = is_cut
        self.gateway.hook = lambda _: 503 if is_cut else None

    def make(self, **fields: Any) -> Box:
        """A sandbox that has to land on this node."""
        box = self.create(**fields)
        if (found := box.info()["node"]) != self.id:
            raise AssertionError(f"it went to {found}, and not {self.id}")
        return box


class Cluster:
    def __init__(self, hosts: Hosts, kubernetes: ControlPlane, postgres: Postgres) -> None:
        self.hosts, self.kubernetes, self.postgres = hosts, kubernetes, postgres
        self.name, self.catalog = f"c{os.urandom(4).hex()}", postgres.create()

    def prepare(self, *flags: str) -> Node:
        return Node(self, Path(tempfile.mkdtemp(dir=self.hosts.scratch)), *flags)

    def add(self, *flags: str) -> Node:
        self.hosts.all.append(node := self.prepare(*flags))
        node.start()
        return node

    def pair(self, *flags: str) -> tuple[Node, Node]:
        """Both have the base template, and know of each other."""
        one, other = self.add(*flags), self.add(*flags)
        one.cli("template", "import", "base", str(self.hosts.root))
        until(lambda: self.sql("SELECT COUNT(*) FROM template_copies") == [(2,)])
        until(lambda: all(it["has_room"] for node in (one, other) for it in states(node).values()))
        return one, other

    def sql(self, statement: str) -> list[Any]:
        return run(self.catalog, statement)


def states(node: Host) -> dict[str, dict[str, Any]]:
    return {it["id"]: it for it in node.call("GET", "status")["nodes"]}

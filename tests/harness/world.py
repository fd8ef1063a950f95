"""A stand-in for the internet: a second network namespace, and a resolver on the host's loopback."""

import ctypes
import os
import socket
import socketserver
import subprocess
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from typing import Any, TypeVar

from . import ROOT, sh, until
from .web import Authority, Site

HOST = "203.0.113.1"
PUBLIC = "203.0.113.10"
# The same test host has these addresses too.
SECOND = "203.0.113.11"
PRIVATE = ["10.9.8.7", "172.16.9.8", "192.168.9.8", "100.64.9.8", "169.254.9.8"]
NAME = "files.example.test"
# This one is a CNAME for that.
ALIAS = "alias.example.test"
OTHER = "other.example.test"
INNER = "inner.example.test"
ADDRESSES = {NAME: PUBLIC, ALIAS: PUBLIC, OTHER: PUBLIC, INNER: PRIVATE[0]}
# Every name below it is the host's loopback.
DOMAIN = "sandboxes.test"
# With these a server builds its built-in templates from what the test host has.
MIRROR = (
    f"--build-variables=APT_SOURCE=deb [trusted=yes] http://{NAME}/mirror/debian ./,"
    f"PIP_NO_INDEX=1,PIP_FIND_LINKS=http://{NAME}/mirror/wheels/,PIP_TRUSTED_HOST={NAME}"
)
RESOLVER = "127.0.0.53"
CLONE_NEWNET = 0x4000_0000

T = TypeVar("T")


class Files(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: Any) -> None:
        pass


class Web(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True


class World:
    def __init__(self, scratch: Path) -> None:
        self.files = scratch / "world"
        self.files.mkdir()
        (self.files / "hello").write_text("hello from outside")
        (self.files / "mirror").symlink_to(ROOT / "target/mirror")
        self.queries: list[str] = []
        self._holder = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
        self._namespace = Path(f"/proc/{self._holder.pid}/ns/net")
        until(lambda: self._namespace.readlink() != Path("/proc/self/ns/net").readlink())
        there = f"nsenter --net={self._namespace} ip"
        (scratch / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
        sh(f"""
            ip link add world type veth peer name host netns {self._holder.pid}
            ip address add {HOST}/24 dev world
            ip link set world up
            {there} address add {PUBLIC}/24 dev host
            {there} address add {SECOND}/24 dev host
            {there} link set lo up
            {there} link set host up
            {there} route add default via {HOST}
            for address in {" ".join(PRIVATE)}; do
                {there} address add $address dev host
                ip route add $address via {PUBLIC}
            done
            mount --bind {scratch}/resolv.conf /etc/resolv.conf
        """)
        self.serve(self.inside(lambda: Web(("", 80), partial(Files, directory=str(self.files)))))
        self.authority = Authority(scratch / "authority")
        os.environ["SSL_CERT_FILE"] = str(self.authority.certificate)
        self.certificate = self.authority.issue("world", "*.example.test")
        self.site = self.inside(lambda: Site(self.files))
        self.serve(self.site.secured(self.certificate))
        self.serve(socketserver.UDPServer((RESOLVER, 53), self._answer_datagram))
        self.serve(Web((RESOLVER, 53), self._answer_stream))

    def close(self) -> None:
        del os.environ["SSL_CERT_FILE"]
        self._holder.kill()
        self._holder.wait()

    @staticmethod
    def serve(server: socketserver.BaseServer) -> None:
        threading.Thread(target=server.serve_forever, daemon=True).start()

    def inside(self, action: Callable[[], T]) -> T:
        """Sockets that `action` opens belong to the test host."""

        def enter() -> T:
            with self._namespace.open() as namespace:
                if ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) != 0:
                    raise OSError("cannot enter the test host")
            return action()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter).result()

    def _answer(self, query: bytes) -> bytes:
        labels, at = [], 12
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode())
            at += 1 + length
        self.queries.append(name := ".".join(labels))
        address = "127.0.0.1" if name.endswith(f".{DOMAIN}") else ADDRESSES.get(name)
        owner, records = b"\xc0\x0c", []
        if name == ALIAS:
            target = b"".join(bytes([len(label)]) + label.encode() for label in [*NAME.split("."), ""])
            owner, records = target, [owner + b"\0\5\0\1\0\0\0\0\0" + bytes([len(target)]) + target]
        if address and query[at + 1 : at + 3] == b"\0\1":
            records.append(owner + b"\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address))
        header = query[:2] + bytes([0x81, 0x80 if address else 0x83, 0, 1, 0, len(records), 0, 0, 0, 0])
        return header + query[12 : at + 5] + b"".join(records)

    def _answer_datagram(self, request: Any, client: Any, _: Any) -> Any:
        query, listener = request
        listener.sendto(self._answer(query), client)

    def _answer_stream(self, connection: Any, *_: Any) -> Any:
        with connection.makefile("rb") as incoming:
            while length := int.from_bytes(incoming.read(2), "big"):
                answer = self._answer(incoming.read(length))
                connection.sendall(len(answer).to_bytes(2, "big") + answer)

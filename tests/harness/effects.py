"""A server on the test host that counts what sandboxes have done to the outside world."""

import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from .world import PUBLIC, World


class Effects(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__((PUBLIC, 0), Handler)
        self.paths: list[str] = []
        #: Requests are answered only while it is set.
        self.answering = threading.Event()
        self.answering.set()

    @classmethod
    def start(cls, world: World) -> "Effects":
        world.serve(effects := world.inside(cls))
        return effects

    def url(self, name: str) -> str:
        return f"http://{PUBLIC}:{self.server_port}/{name}"

    def command(self, name: str) -> str:
        """For BusyBox. It has the effect, writes a file and prints."""
        return f"wget -qO- {self.url(name)} && echo ran >>/{name}"

    @property
    def counts(self) -> Counter[str]:
        return Counter(self.paths)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Sandboxes are killed in the middle of requests."""


class Handler(BaseHTTPRequestHandler):
    server: Effects

    def count(self) -> None:
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.paths.append(self.path.removeprefix("/"))
        self.server.answering.wait()
        self.send_response_only(200)
        self.send_header("Content-Length", "5")
        self.end_headers()
        self.wfile.write(b"done\n")

    do_GET = do_POST = count

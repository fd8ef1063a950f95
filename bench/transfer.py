"""A file into a sandbox and out of it, against the same client with a server that only copies."""

import http.client
import multiprocessing
import os
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from time import perf_counter

from harness import MIB
from harness.server import Server

from .subjects import expect
from .timing import alternate, heading, row

SIZE = 512 * MIB
BUFFER = memoryview(bytearray(MIB))


class Copier(BaseHTTPRequestHandler):
    """Its path is that of a file, which it reads or writes a MiB at a time."""

    def do_PUT(self) -> None:
        with Path(self.path).open("wb", buffering=0) as file:
            for _ in range(SIZE // MIB):
                file.write(BUFFER[: self.rfile.readinto(BUFFER)])
        self.send_response_only(200)
        self.end_headers()

    def do_DELETE(self) -> None:
        Path(self.path).unlink(missing_ok=True)
        self.send_response_only(200)
        self.end_headers()

    def do_GET(self) -> None:
        self.send_response_only(200)
        self.end_headers()
        with Path(self.path).open("rb", buffering=0) as file:
            while count := file.readinto(BUFFER):
                self.wfile.write(BUFFER[:count])


def move(port: int, path: str, key: str, body: bytes | None) -> float:
    """An upload makes a new file."""
    connection, headers = http.client.HTTPConnection("127.0.0.1", port), {"Authorization": f"Bearer {key}"}
    os.sync()
    if body:
        connection.request("DELETE", path, headers=headers)
        connection.getresponse().read()
    began, received = perf_counter(), 0
    connection.request("PUT" if body else "GET", path, body, headers)
    response = connection.getresponse()
    while count := response.readinto(BUFFER):
        received += count
    took = perf_counter() - began
    expect((response.status, received if body is None else SIZE), (200, SIZE))
    return took


def measure(server: Server) -> None:
    with HTTPServer(("127.0.0.1", 0), Copier) as plain:
        (process := multiprocessing.get_context("fork").Process(target=plain.serve_forever)).start()
        places = [
            (plain.server_port, f"{server.directory}/pool/plain"),
            (server.port, f"/api/sandboxes/{server.create().id}/files?path=file"),
        ]
        try:
            heading("MiB/s, median of 9", "Loopback", "Hibernal", "Of loopback's", "Target", "Failures")
            for name, body in {"upload": os.urandom(SIZE), "download": None}.items():
                both = alternate([partial(move, *place, server.key, body) for place in places], 9)
                theirs, ours = (SIZE / MIB / samples.median for samples in both)
                failures = sum(samples.failures for samples in both)
                row(name, f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.0%}", "50%", failures)
        finally:
            process.kill()

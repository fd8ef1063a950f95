"""The one HTTP client with which both products are measured."""

import http.client
import json
import socket
import threading
from typing import Any


class Thin(threading.local):
    """Each thread has a connection of its own."""

    def __init__(self, address: str | tuple[str, int], headers: dict[str, str]) -> None:
        self.address = address
        self.headers = headers | {"Content-Type": "application/json"}
        self.connection = http.client.HTTPConnection("localhost")

    def _connect(self) -> socket.socket:
        if isinstance(self.address, tuple):
            connection = socket.create_connection(self.address)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return connection
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(self.address)
        return connection

    def open(self, method: str, path: str, body: Any = None) -> http.client.HTTPResponse:
        if self.connection.sock is None:
            self.connection.sock = self._connect()
        self.connection.request(
            method, path, None if body is None else json.dumps(body).encode(), self.headers
        )
        response = self.connection.getresponse()
        if response.status >= 400:
            raise RuntimeError(f"{method} {path}: {response.status} {response.read().decode()}")
        return response

    def call(self, method: str, path: str, body: Any = None) -> Any:
        return json.loads(self.open(method, path, body).read() or b"null")

"""Requests to the native API."""

import json
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import httpx

from .errors import HibernalError, Unavailable, of_problem

T = TypeVar("T")


class Transport:
    def __init__(self, url: str, key: str, patience: float) -> None:
        if urlsplit(url).scheme not in ("http", "https"):
            raise HibernalError(f"a URL looks like http://127.0.0.1:8700, not {url!r}", "invalid")
        self.url, self.key, self.patience = url.rstrip("/"), key, patience
        # A wake or a save may take any time, so only probes can tell that a host has died.
        probes = {"TCP_KEEPIDLE": 10, "TCP_KEEPALIVE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4}
        options = [
            (socket.IPPROTO_TCP, getattr(socket, it), probes[it]) for it in probes if hasattr(socket, it)
        ]
        self.http = httpx.Client(
            headers={"Authorization": f"Bearer {key}"},
            timeout=httpx.Timeout(None, connect=10),
            transport=httpx.HTTPTransport(
                socket_options=[(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1), *options]
            ),
        )

    @contextmanager
    def _open(self, method: str, path: list[str], **options: Any) -> Iterator[httpx.Response]:
        url = "/".join([self.url, "api", *(quote(part, safe="").replace(".", "%2E") for part in path)])
        try:
            with self.http.stream(method, url, **options) as response:
                if response.headers.get("Content-Type") == "application/problem+json":
                    raise of_problem(json.loads(response.read()))
                if not response.is_success:
                    kind = Unavailable if response.is_server_error else HibernalError
                    raise kind(f"the answer, {response.status_code}, is not a Hibernal server's", "foreign")
                yield response
        except httpx.TransportError as error:
            raise Unavailable(f"cannot reach {self.url}: {error}", "unreachable") from error

    def call(self, method: str, path: list[str], **options: Any) -> Any:
        """Only for requests that can be repeated."""

        def attempt() -> Any:
            with self._open(method, path, **options) as response:
                return json.loads(response.read() or b"null")

        return self.retrying(attempt)

    def lines(self, method: str, path: list[str], **options: Any) -> Iterator[dict[str, Any]]:
        with self._open(method, path, **options) as response:
            rest = b""
            # httpx's own splitting also ends a line at U+2028 and the like.
            for chunk in response.iter_bytes():
                *whole, rest = (rest + chunk).split(b"\n")
                for line in map(json.loads, whole):
                    if line["type"] == "error":
                        raise of_problem(line)
                    yield line

    def retrying(self, attempt: Callable[[], T]) -> T:
        pause, ends = 0.05, None
        while True:
            began = time.monotonic()
            try:
                return attempt()
            except Unavailable:
                # An attempt that has outlasted the patience had reached the server, so this is a new outage.
                if ends is None or time.monotonic() - began > self.patience:
                    pause, ends = 0.05, time.monotonic() + self.patience
                if time.monotonic() + pause > ends:
                    raise
            time.sleep(pause)
            pause = min(2 * pause, 2)

"""A bucket behind a gateway that counts, delays and fails requests. MinIO serves it, or else a mock."""

import hashlib
import hmac
import http.client
import os
import re
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, MutableSequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, quote, unquote, urlsplit

from . import ROOT, free_port, until

TOOLS = ROOT / "target/tools/bin"
USER, PASSWORD, REGION = "hibernal", "not-a-secret", "us-east-1"
Answer = tuple[int, dict[str, str], bytes]


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes

    @property
    def key(self) -> str:
        return unquote(urlsplit(self.target).path).removeprefix("/").partition("/")[2]

    def writes(self, part: str = "") -> bool:
        return self.method in ("PUT", "POST", "DELETE") and part in self.key


def credentials(port: int, address: str = "127.0.0.1") -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": f"http://{address}:{port}",
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "AWS_REGION": REGION,
    }


class Mock:
    """As much of S3 as Hibernal uses, in memory."""

    def __init__(self) -> None:
        self.buckets: dict[str, dict[str, bytes]] = {}
        self.lock = threading.Lock()

    def answer(self, request: Request) -> Answer:
        url = urlsplit(request.target)
        objects, query = self.buckets.setdefault(url.path.split("/")[1], {}), parse_qs(url.query, True)
        headers = {"ETag": '"0"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
        match request.method, request.key, objects.get(request.key):
            case "PUT", "", _:
                return 200, headers, b""
            case "PUT", key, _ if "if-none-match" in request.headers:
                with self.lock:
                    status = 412 if key in objects else 200
                    objects.setdefault(key, request.body)
                return status, headers, b""
            case "PUT", key, _:
                objects[key] = request.body
                return 200, headers, b""
            case "DELETE", key, _:
                objects.pop(key, None)
                return 204, {}, b""
            case "POST", _, _:
                keys = re.findall("<Key>(.*?)</Key>", request.body.decode())
                gone = [f"<Deleted><Key>{key}</Key></Deleted>" for key in keys if [objects.pop(key, None)]]
                return 200, {}, f"<DeleteResult>{''.join(gone)}</DeleteResult>".encode()
            case "GET", "", _:
                return 200, {}, self._list(objects.copy(), query.get("prefix", [""])[0], "delimiter" in query)
            case _, _, bytes(data) if wanted := re.findall(r"\d+", request.headers.get("range", "")):
                start, end = int(wanted[0]), min(int(wanted[1]) + 1, len(data))
                headers["Content-Range"] = f"bytes {start}-{end - 1}/{len(data)}"
                return (206, headers, data[start:end]) if start < end else (416, {}, b"")
            case _, _, bytes(data):
                return 200, headers, data
        return 404, {}, b""

    @staticmethod
    def _list(objects: dict[str, bytes], prefix: str, shallow: bool) -> bytes:
        found = set()
        for key in (key for key in objects if key.startswith(prefix)):
            directory, slash, _ = key.removeprefix(prefix).partition("/")
            facts = f"<Size>{len(objects[key])}</Size><LastModified>2026-01-01T00:00:00Z</LastModified>"
            found.add(
                f"<CommonPrefixes><Prefix>{prefix}{directory}/</Prefix></CommonPrefixes>"
                if shallow and slash
                else f"<Contents><Key>{key}</Key>{facts}</Contents>"
            )
        return f"<ListBucketResult>{''.join(sorted(found))}</ListBucketResult>".encode()

    def close(self) -> None:
        self.buckets.clear()


class Minio:
    def __init__(self, directory: Path, address: str = "127.0.0.1") -> None:
        self.address, self.port = address, free_port()
        env = {"MINIO_ROOT_USER": USER, "MINIO_ROOT_PASSWORD": PASSWORD, "MINIO_UPDATE": "off"}
        env |= {"MINIO_BROWSER": "off", "HOME": str(directory), "PATH": os.environ["PATH"]}
        command = [str(TOOLS / "minio"), "server", "--quiet", f"--address={self.address}:{self.port}"]
        self.process = subprocess.Popen([*command, directory / "data"], env=env, stdout=subprocess.DEVNULL)
        until(self._is_up)

    def _is_up(self) -> bool:
        with suppress(OSError):
            return self.answer(Request("GET", "/minio/health/cluster", {}, b""))[0] == 200
        return False

    def answer(self, request: Request) -> Answer:
        connection = http.client.HTTPConnection(self.address, self.port)
        try:
            connection.request(request.method, request.target, request.body, request.headers)
            response = connection.getresponse()
            headers = {name: value for name, value in response.getheaders() if name != "Transfer-Encoding"}
            return response.status, headers, response.read()
        finally:
            connection.close()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def signed(method: str, path: str, query: str = "", body: bytes = b"") -> Request:
    """By AWS's Signature Version 4. The query must be in order."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    headers = {"host": "localhost", "x-amz-content-sha256": "UNSIGNED-PAYLOAD", "x-amz-date": now}
    names, scope = ";".join(headers), f"{now[:8]}/{REGION}/s3/aws4_request"
    lines = [method, path, query, *(f"{n}:{v}" for n, v in headers.items()), "", names, "UNSIGNED-PAYLOAD"]
    digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
    key = f"AWS4{PASSWORD}".encode()
    for part in [*scope.split("/"), f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{digest}"]:
        key = hmac.digest(key, part.encode(), "sha256")
    headers["authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={USER}/{scope}, SignedHeaders={names}, Signature={key.hex()}"
    )
    return Request(method, f"{path}?{query}", headers, body)


class Bucket:
    """Its own methods go past the gateway."""

    def __init__(self, backend: Mock | Minio) -> None:
        self.backend, self.name = backend, os.urandom(6).hex()
        self.url = f"s3://{self.name}"
        self._call("PUT", "")

    def _call(self, method: str, key: str, query: str = "", body: bytes = b"") -> bytes:
        status, _, data = self.backend.answer(signed(method, f"/{self.name}/{quote(key)}", query, body))
        if status >= 300:
            raise RuntimeError(f"{method} {key}: {status} {data!r}")
        return data

    def objects(self, prefix: str = "") -> dict[str, int]:
        found: dict[str, int] = {}
        while True:
            after = f"&start-after={quote(max(found), safe='')}" if found else ""
            page = self._call("GET", "", f"list-type=2&prefix={quote(prefix, safe='')}{after}").decode()
            found |= {key: int(size) for key, size in re.findall(r"<Key>(.*?)</Key>.*?<Size>(\d+)", page)}
            if "<IsTruncated>true" not in page:
                return dict(sorted(found.items()))

    def read(self, key: str) -> bytes:
        return self._call("GET", key)

    def write(self, key: str, data: bytes) -> None:
        self._call("PUT", key, body=data)

    def delete(self, key: str) -> None:
        self._call("DELETE", key)

    def corrupt(self, key: str) -> None:
        """Flips one bit in the middle."""
        data = bytearray(self.read(key))
        data[len(data) // 2] ^= 1
        self.write(key, bytes(data))

    def truncate(self, key: str) -> None:
        self.write(key, self.read(key)[:100])


class Gateway(ThreadingHTTPServer):
    """One server's way to the store."""

    request_queue_size = 256

    def __init__(self, backend: Mock | Minio, listener: socket.socket | None = None) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        if listener:
            self.socket.close()
            self.socket = listener
        self.backend = backend
        self.requests: MutableSequence[Request] = []
        #: It may wait, change the request, or return a status to answer with.
        self.hook: Callable[[Request], int | None] = lambda _: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    @contextmanager
    def hooked(self, hook: Callable[[Request], int | None]) -> Iterator[None]:
        before, self.hook = self.hook, hook
        try:
            yield
        finally:
            self.hook = before

    @contextmanager
    def stalling(self, stalls: Callable[[Request], bool]) -> Iterator[list[Request]]:
        """Yields the requests that are held up, which go on at the end."""
        released, stalled = threading.Event(), list[Request]()

        def hook(request: Request) -> None:
            if stalls(request):
                stalled.append(request)
                released.wait()

        try:
            with self.hooked(hook):
                yield stalled
        finally:
            released.set()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Servers are killed in the middle of requests."""

    def close(self) -> None:
        self.shutdown()
        self.socket.close()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Gateway

    def relay(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, self.path, headers, self.rfile.read(length))
        if len(request.body) < length:
            raise ConnectionError
        self.server.requests.append(request)
        refusal = self.server.hook(request)
        status, headers, body = (
            (refusal, {"ETag": "0"}, b"") if refusal else self.server.backend.answer(request)
        )
        self.send_response_only(status)
        for name, value in ({"Content-Length": str(len(body))} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

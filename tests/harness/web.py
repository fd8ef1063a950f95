"""Certificates, and what the test host serves for the tests of egress: HTTPS, and two kinds of proxy."""

import base64
import select
import socket
import socketserver
import ssl
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from typing import Any

from . import sh


class Authority:
    def __init__(self, directory: Path) -> None:
        directory.mkdir()
        self.directory, self.certificate = directory, directory / "authority.pem"
        self._make("authority", "-addext keyUsage=keyCertSign")

    def _make(self, name: str, options: str) -> None:
        key = f"-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {name}.key"
        sh(f"cd {self.directory}; openssl req -x509 {key} -subj /CN={name} {options} -out {name}.pem 2>&1")

    def issue(self, name: str, *hosts: str) -> tuple[Path, Path]:
        """A certificate and its key."""
        names = ",".join(f"IP:{host}" if host[0].isdigit() else f"DNS:{host}" for host in hosts)
        extensions = f"-addext 'subjectAltName={names}' -addext basicConstraints=CA:FALSE"
        self._make(name, f"-CA authority.pem -CAkey authority.key {extensions}")
        return self.directory / f"{name}.pem", self.directory / f"{name}.key"

    def issue_client(self, name: str, group: str) -> tuple[Path, Path]:
        options = f"-subj /O={group}/CN={name} -addext basicConstraints=CA:FALSE"
        self._make(name, f"-CA authority.pem -CAkey authority.key {options}")
        return self.directory / f"{name}.pem", self.directory / f"{name}.key"


class Threaded(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Tests cut connections on purpose."""


class Secure(Threaded):
    context: ssl.SSLContext

    def secured(self, certificate: tuple[Path, Path]) -> "Secure":
        self.context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        self.context.load_cert_chain(*certificate)
        return self

    def finish_request(self, request: Any, client_address: Any) -> None:
        with self.context.wrap_socket(request, server_side=True) as stream:
            super().finish_request(stream, client_address)


class Site(Secure):
    """Serves files, and notes each request. It echoes nothing."""

    def __init__(self, files: Path) -> None:
        super().__init__(("", 443), partial(Page, directory=str(files)))
        self.requests: list[dict[str, str]] = []


class Page(SimpleHTTPRequestHandler):
    server: Site
    protocol_version = "HTTP/1.1"

    def do_GET(self) -> None:
        seen = {name.lower(): value for name, value in self.headers.items()} | {"path": self.path}
        if (login := seen.get("authorization", "")).startswith("Basic "):
            seen["login"] = base64.b64decode(login[6:]).decode()
        if self.path.startswith("/private/") and "login" not in seen:
            self.send_response(401)
            self.send_header("WWW-Authenticate", 'Basic realm="private"')
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        self.server.requests.append(seen)
        super().do_GET()

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Proxy(Secure):
    """Speaks SOCKS5 with a login, or HTTP's CONNECT. It notes each request as (login, host, port)."""

    def __init__(self, address: tuple[str, int], hosts: dict[str, str] | None = None) -> None:
        super().__init__(address, Tunnel)
        self.hosts = hosts or {}
        self.requests: list[tuple[str, str, int]] = []

    def finish_request(self, request: Any, client_address: Any) -> None:
        is_secure = hasattr(self, "context")
        (Secure if is_secure else Threaded).finish_request(self, request, client_address)


class Tunnel(socketserver.StreamRequestHandler):
    server: Proxy

    def counted(self) -> bytes:
        return self.rfile.read(self.rfile.read(1)[0])

    def socks(self) -> tuple[str, str, int]:
        self.counted()
        self.wfile.write(b"\5\2")
        login = b":".join([self.rfile.read(1), self.counted(), self.counted()][1:])
        self.wfile.write(b"\1\0")
        is_name = self.rfile.read(4)[3] == 3
        host = self.counted().decode() if is_name else socket.inet_ntoa(self.rfile.read(4))
        return login.decode(), host, int.from_bytes(self.rfile.read(2), "big")

    def connect(self) -> tuple[str, str, int]:
        first, *lines = iter(lambda: self.rfile.readline().decode().strip(), "")
        host, port = first.split()[1].split(":")
        logins = [line.split()[-1] for line in lines if line.lower().startswith("proxy-authorization")]
        return base64.b64decode("".join(logins)).decode(), host, int(port)

    def handle(self) -> None:
        is_socks = self.rfile.read(1) == b"\5"
        _, host, port = asked = self.socks() if is_socks else self.connect()
        self.server.requests.append(asked)
        with socket.create_connection((self.server.hosts.get(host, host), port)) as far:
            self.wfile.write(b"\5\0\0\1" + bytes(6) if is_socks else b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)

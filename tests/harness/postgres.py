"""Debian's PostgreSQL, and a relay that can lose a commit or its answer."""

import os
import signal
import socket
import socketserver
import subprocess
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

import psycopg

from . import ROOT, free_port, until
from .web import Threaded
from .world import World


class Postgres:
    def __init__(self, directory: Path, *options: str, address: str = "127.0.0.1") -> None:
        self.directory, self.options, self.address = directory, options, address
        self.port = free_port()
        self.start()

    def start(self) -> None:
        command = [f"{ROOT}/scripts/postgres.sh", str(self.directory), f"-h{self.address}", f"-p{self.port}"]
        with (self.directory / "log").open("ab") as log:
            self.process = subprocess.Popen([*command, *self.options], stderr=log)
        until(self._is_up)

    def _is_up(self) -> bool:
        if self.process.poll() is not None:
            raise RuntimeError((self.directory / "log").read_text())
        with suppress(psycopg.OperationalError):
            return bool(run(self.url("postgres"), "SELECT 1"))
        return False

    def crash(self) -> None:
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def url(self, database: str) -> str:
        return f"postgres://test:hunter2@{self.address}:{self.port}/{database}"

    def create(self, like: str = "template0") -> str:
        """Returns the new database's URL. `like` may be another's."""
        name = f"d{os.urandom(6).hex()}"
        run(self.url("postgres"), f"CREATE DATABASE {name} TEMPLATE {like.split('/')[-1]}")
        return self.url(name)


def run(url: str, statement: str) -> list[Any]:
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement.encode())
        return cursor.fetchall() if cursor.description else []


class Relay(Threaded):
    """Hangs up at the next commit of a transaction that holds `trigger`, having passed it on if `passes`.
    With `closes` it hangs up at the trigger itself, and passes nothing until `is_closed` is cleared."""

    def __init__(self, postgres: Postgres) -> None:
        super().__init__(("127.0.0.1", 0), Carrier)
        self.postgres = postgres
        self.trigger, self.passes, self.closes, self.is_closed = b"", False, False, False
        World.serve(self)

    def url(self, direct: str) -> str:
        return direct.replace(f":{self.postgres.port}/", f":{self.server_address[1]}/") + "?sslmode=disable"


class Carrier(socketserver.BaseRequestHandler):
    server: Relay

    def handle(self) -> None:
        relay, is_armed = self.server, False
        with socket.create_connection(("127.0.0.1", relay.postgres.port)) as database, suppress(OSError):
            threading.Thread(target=self.answer, args=[database], daemon=True).start()
            while (data := self.request.recv(1 << 16)) and not relay.is_closed:
                is_armed |= bool(relay.trigger) and relay.trigger in data
                if is_armed and (relay.closes or b"COMMIT" in data):
                    relay.trigger, relay.is_closed = b"", relay.closes
                    self.request.shutdown(socket.SHUT_RDWR)
                    database.sendall(data if relay.passes else b"")
                    break
                database.sendall(data)
            database.shutdown(socket.SHUT_WR)

    def answer(self, database: socket.socket) -> None:
        with suppress(OSError):
            while data := database.recv(1 << 16):
                self.request.sendall(data)

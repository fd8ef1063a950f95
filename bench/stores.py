"""A MinIO, and the two products that save to it."""

import os
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx

from harness import BASE
from harness.hosts import Host, Hosts
from harness.s3 import TOOLS, Answer, Minio, Request, credentials


class Watched(Minio):
    """Notes when each request that came through a gateway was answered."""

    def __init__(self, directory: Path) -> None:
        self.answered: list[tuple[float, str, str, int]] = []
        super().__init__(directory)

    def answer(self, request: Request) -> Answer:
        answer = super().answer(request)
        self.answered.append((time.time(), request.method, request.key, len(request.body)))
        return answer


class Site(Hosts):
    backend: Watched
    flags = ("--default-idle=off", "--hibernate-after=1h")

    def start(self) -> Host:
        """A server that reaches MinIO directly."""
        host = self.empty(**credentials(self.backend.port))
        host.http.timeout = httpx.Timeout(1800)
        return host

    def reroute(self, host: Host, latency: float | None) -> None:
        """Through its gateway, which holds every request for that many seconds, or directly."""
        host.gateway.requests = deque(maxlen=0)
        host.gateway.hook = lambda _: time.sleep(latency or 0)
        host.variables |= credentials(self.backend.port if latency is None else host.gateway.server_port)
        host.restart()


@contextmanager
def site(scratch: Path) -> Iterator[tuple[Site, Host]]:
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=scratch)))
        stack.callback((minio := Watched(directory)).close)
        stack.callback((site := Site(directory, minio, BASE)).close)
        (host := site.start()).cli("template", "import", "base", str(BASE))
        host.settle()
        yield site, host


class Restic:
    """With a new repository, and its default settings."""

    def __init__(self, site: Site) -> None:
        name = f"restic-{os.urandom(4).hex()}"
        self.env = credentials(site.backend.port) | {
            "RESTIC_REPOSITORY": f"s3:http://127.0.0.1:{site.backend.port}/{name}",
            "RESTIC_PASSWORD": "benchmark",
            "RESTIC_CACHE_DIR": str(site.scratch / name),
        }
        self("init")

    def __call__(self, *arguments: str | Path) -> float:
        began = time.perf_counter()
        subprocess.run(
            [TOOLS / "restic", "--quiet", *arguments], env=self.env, check=True, capture_output=True
        )
        return time.perf_counter() - began

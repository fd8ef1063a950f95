"""The chart, installed on the lab's Kubernetes with PostgreSQL and MinIO beside it."""

import base64
import json
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import httpx

from . import BASE, BINARY, ROOT, until
from .kubernetes import GATEWAY, Lab, Machine
from .postgres import Postgres
from .s3 import Bucket, Minio, credentials
from .server import Box, Refused, Server

NODES = "--selector=app.kubernetes.io/component=node"


class Client(Server):
    """Of a server that it has not started."""

    def __init__(self, address: str, key: str) -> None:
        self.url, self.port, self.key = f"http://{address}:8700", 8700, key
        timeout = httpx.Timeout(120, connect=1)
        # A Service picks a pod for each connection.
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {key}", "Connection": "close"},
            timeout=timeout,
        )


class Release:
    def __init__(self, scratch: Path, stack: ExitStack, *postgres: str) -> None:
        self.lab = lab = Lab(scratch / "lab", BINARY.with_name("image.tar"))
        stack.callback(lab.close)
        self.postgres = Postgres(Path(tempfile.mkdtemp(dir=scratch)), *postgres, address=GATEWAY)
        stack.callback(self.postgres.crash)
        stack.callback((minio := Minio(Path(tempfile.mkdtemp(dir=scratch)), GATEWAY)).close)
        self.values: dict[str, Any] = {
            "image": {"repository": "localhost/hibernal", "pullPolicy": "Never"},
            "nodes": 2,
            "volume": {"storageClass": "local"},
            "postgres": {"url": self.postgres.create()},
            "bucket": {"url": Bucket(minio).url, "variables": credentials(minio.port, GATEWAY)},
            "ingress": {"enabled": True, "host": "sandboxes.test", "tlsSecret": "certificate"},
            "settings": {"pool-max": "6GiB", "spares": 2, "egress-deny": ["a.test", "b.test"]},
        }
        self.helm("install")
        self.key = base64.b64decode(lab.get("secret", "hibernal")["data"]["HIBERNAL_API_KEY"]).decode()
        self.service = Client(lab.get("service", "hibernal")["spec"]["clusterIP"], self.key)
        self.await_whole()
        self.service.cli("template", "import", "base", str(BASE))
        self.await_spares()

    def helm(self, verb: str) -> None:
        self.lab.run(
            "helm", verb, "hibernal", f"{ROOT}/deploy/chart", "--values=-", input=json.dumps(self.values)
        )

    def pods(self) -> dict[str, dict[str, Any]]:
        return {pod["metadata"]["name"]: pod for pod in self.lab.get("pods", NODES)["items"]}

    def client_of(self, pod: str) -> Client:
        return Client(self.pods()[pod]["status"]["podIP"], self.key)

    def await_whole(self) -> None:
        """Both nodes are up and have room, and the Service leads to both."""
        seen = set()

        def is_whole() -> bool:
            with suppress(httpx.TransportError, Refused):
                status = self.service.call("GET", "status")
                if [node["has_room"] for node in status["nodes"]] == [True, True]:
                    seen.add(status["node"])
            return len(seen) == 2

        until(is_whole, 300)

    def await_spares(self) -> None:
        for client in map(self.client_of, self.pods()):
            until(lambda client=client: client.call("GET", "status")["spares"] == 2, 300)  # type: ignore[misc]

    def pod_of(self, box: Box) -> str:
        node = box.info()["node"]
        return str(next(it["host"] for it in box.server.call("GET", "status")["nodes"] if it["id"] == node))

    def sides(self, box: Box) -> tuple[Machine, Client]:
        """The sandbox's machine, and the pod on the other, which leads to the Service from here on."""
        own, pods = self.pod_of(box), self.pods()
        machine, other = sorted(self.lab.machines, key=lambda it: it.name != pods[own]["spec"]["nodeName"])
        self.lab.enter_at(other)
        return machine, self.client_of(next(name for name in pods if name != own))

    def log(self, pod: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.lab.kubectl("logs", pod).splitlines()]

"""Every mistake gets a clear error in its API's shape, and changes nothing."""

import json
import re
import socket
import subprocess
from pathlib import Path
from typing import Any

import httpx
import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException

from harness import BINARY, GIB, MIB
from harness.server import KEY, Box, Server

UNKNOWN = "a" * 21


@pytest.mark.parametrize(
    ("body", "status", "phrase"),
    [
        (b"{", 400, "malformed"),
        (b"[]", 400, "JSON object"),
        ("{}".encode("utf-16"), 400, "UTF-8"),
        (b'{"metadata": ' + b"[" * 5000, 400, "metadata"),
        (b" " * 9 * MIB, 413, "at most 8.0 MiB"),
        ({"memroy_bytes": 1}, 400, "memroy_bytes"),
        ({"cpus": "two"}, 400, "cpus"),
        ({"cpus": 0}, 400, "cpus must be from 1"),
        ({"cpus": 100_000}, 400, "the host's"),
        ({"memory_bytes": 1 << 60}, 400, "the host's"),
        ({"disk_bytes": 1 << 60}, 400, "the pool's"),
        ({"timeout_seconds": -1}, 400, "timeout_seconds"),
        ({"timeout_seconds": 1e18}, 400, "100 years"),
        ({"name": "../x"}, 400, "name"),
        ({"template": "nope"}, 404, "nope"),
        ({"template": "a\0b"}, 404, "template"),
        ({"env": {"A=B": "c"}}, 400, "A=B"),
        ({"env": {"A": "x" * 200_000}}, 400, "128 KiB"),
        ({"metadata": {str(key): "" for key in range(200)}}, 400, "128 pairs"),
        ({"metadata": {"hibernal.dsk": "1GiB"}}, 400, "hibernal.dsk"),
        ({"public_ports": [0]}, 400, "port 0"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_native_create_is_refused(server: Server, body: Any, status: int, phrase: str) -> None:
    answer = server.http.post("/api/sandboxes", content=body if isinstance(body, bytes) else json.dumps(body))
    assert (answer.status_code, answer.headers["Content-Type"]) == (status, "application/problem+json")
    assert answer.json()["status"] == status and phrase in answer.json()["detail"]
    assert server.list() == []


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"timeout": 0}, "above zero"),
        ({"timeout": -5}, "timeout"),
        ({"memoryMB": 1 << 30}, "the host's"),
        ({"autoResume": {"enabled": True}}, "autoPause"),
        ({"metadata": {"hibernal.disk": "lots"}}, "hibernal.disk"),
        ({"iam": {"tokens": {"a": {}}}}, "iam"),
        ({"volumeMounts": [{"name": "a", "path": "a"}]}, "must start with"),
        ({"network": {"denyOut": ["203.0.113.0/33"]}}, "203.0.113.0/33"),
    ],
    ids=str,
)
def test_e2b_create_is_refused(server: Server, fields: dict[str, Any], phrase: str) -> None:
    answer = server.http.post("/v2/sandboxes", json={"templateID": "base"} | fields)
    assert (answer.status_code, answer.json()["code"]) == (400, 400) and phrase in answer.json()["message"]
    assert server.list() == []


def test_harmless_variations_are_accepted(server: Server) -> None:
    body = {"templateID": "base", "newerField": 1, "envVars": None, "metadata": {"hibernal.disk": " 2 GiB"}}
    made = server.http.post("/sandboxes", content=json.dumps(body).encode("utf-8-sig") + b"\r\n")
    assert (made.status_code, Box(server, made.json()["sandboxID"]).info()["disk_bytes"]) == (201, 2 * GIB)


def test_every_native_route_is_documented_and_knows_a_missing_sandbox(server: Server) -> None:
    document = server.call("GET", "openapi.json")
    routes = [(method, path) for path, methods in document["paths"].items() for method in methods]
    assert len(routes := [it for it in routes if "{id}" in it[1]]) > 30
    for method, path in routes:
        url = re.sub(r"\{\w+\}", "80", path.replace("{id}", UNKNOWN))
        assert server.http.request(method, url).json()["code"] == "sandbox_not_found", url
    for reference in json.dumps(document).split('"#/components/schemas/')[1:]:
        assert reference.split('"')[0] in document["components"]["schemas"]


def test_unknown_routes_and_ids_have_each_apis_shape(server: Server, box: Box) -> None:
    assert server.http.get("/api/nothing").json()["code"] == "not_found"
    assert server.http.patch("/api/sandboxes").json()["status"] == 405
    assert server.http.get("/api/sandboxes/%FF").json()["code"] == "invalid"
    assert server.http.get("/api/sandboxes?limit=0").json()["code"] == "invalid"
    assert server.http.get(f"/api/sandboxes/{box.id}/ports/70000").json()["code"] == "invalid"
    assert server.http.get("/nothing").json() == {"code": 404, "message": "there is no such route"}
    assert httpx.get(f"{server.url}/v2/sandboxes").json()["code"] == 401
    with pytest.raises(SandboxNotFoundException):
        Sandbox.connect(UNKNOWN)
    with pytest.raises(SandboxException, match="nope"):
        Sandbox.create("nope")
    assert Sandbox.kill(UNKNOWN) is False


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        (b"", "no message"),
        (b"\0\0\0\0\x09{", "cut short"),
        (b"\0\xff\xff\xff\xff", "8.0 MiB"),
        (b"\1\0\0\0\2{}", "compressed"),
    ],
)
def test_malformed_connect_frame_ends_the_stream_with_an_error(
    server: Server, body: bytes, phrase: str
) -> None:
    made = server.http.post("/v2/sandboxes", json={"templateID": "base"}).json()
    headers = {"E2b-Sandbox-Id": made["sandboxID"], "X-Access-Token": made["envdAccessToken"]}
    headers["Content-Type"] = "application/connect+json"
    answer = httpx.post(f"{server.url}/process.Process/Start", content=body, headers=headers)
    error = json.loads(answer.content[5:])["error"]
    assert (answer.status_code, answer.content[0], error["code"]) == (200, 2, "invalid_argument")
    assert phrase in error["message"]


def test_form_with_an_endless_header_is_refused(server: Server, sandbox: Sandbox) -> None:
    kind = {"Content-Type": "multipart/form-data; boundary=edge"}
    answer = httpx.post(sandbox.upload_url("file"), headers=kind, content=b"--edge\r\nX: " + b"x" * 50 * MIB)
    assert answer.status_code == 400 and "4 MiB" in answer.json()["message"]


def test_oversized_head_is_refused(server: Server) -> None:
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(f"GET /api/status HTTP/1.1\r\nX-API-Key: {KEY}\r\nX: {'x' * 300_000}".encode())
        assert client.recv(100).startswith(b"HTTP/1.1 431")


@pytest.mark.parametrize(
    ("wrapper", "phrase"),
    [
        (["setpriv", "--bounding-set=-sys_admin"], "CAP_SYS_ADMIN"),
        (["env", "PATH=/nowhere"], "btrfs-progs"),
        (["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /sys/fs/cgroup; exec "$@"', "-"], "cgroup"),
    ],
    ids=["capability", "programs", "cgroups"],
)
def test_unfit_machine_gets_an_explanation(scratch: Path, wrapper: list[str], phrase: str) -> None:
    for command in [["doctor"], ["serve", "--listen=127.0.0.1:0", f"--data-dir={scratch}/unfit"]]:
        done = subprocess.run([*wrapper, BINARY, *command], capture_output=True, text=True)
        said = done.stdout + done.stderr
        assert done.returncode == 1 and phrase in said and "panicked" not in said
    assert not (scratch / "unfit").exists()

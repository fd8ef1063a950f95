import socket
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox
from websockets.sync.client import connect

from harness import MIB, until
from harness.server import KEY, Box, Server

ECHOED = 418


def serve_echo(box: Box, address: str = "127.0.0.1", port: int = 8000) -> None:
    box.write("echo_server.py", Path(__file__).with_name("echo_server.py").read_bytes())
    box.spawn(f"python echo_server.py {address} {port}")
    box.await_port(port)


def visit(box: Box, port: int = 8000, path: str = "/", **headers: str) -> httpx.Response:
    return httpx.get(box.server.url + path, headers={"Host": f"{port}-{box.id}.localhost"} | headers)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1", "0.0.0.0"])
def test_server_on_any_address_answers_at_its_e2b_host(
    server: Server, sandbox: Sandbox, address: str
) -> None:
    serve_echo(Box(server, sandbox.sandbox_id), address)
    host = sandbox.get_host(8000)
    assert host == f"8000-{sandbox.sandbox_id}.localhost:{server.port}"
    answer = httpx.post(f"{server.url}/api/a%2Fb?x=1", headers={"Host": host}, content=bytes(20 * MIB))
    seen = answer.json()
    assert (answer.status_code, seen["path"], seen["size"]) == (ECHOED, "/api/a%2Fb?x=1", 20 * MIB)
    assert seen["headers"]["host"] == host


def test_native_ports_are_private_until_published_and_see_localhost(server: Server, box: Box) -> None:
    serve_echo(box)
    by_path = f"{server.url}/api/sandboxes/{box.id}/proxy/8000/a%2Fb?x=1"
    assert (visit(box).status_code, httpx.get(by_path).status_code) == (403, 401)
    answer = server.http.get(by_path)
    assert answer.headers["Content-Security-Policy"].split()[0] == "sandbox"
    assert "allow-same-origin" not in answer.headers["Content-Security-Policy"]
    assert (answer.json()["path"], answer.json()["headers"]["host"]) == ("/a%2Fb?x=1", "localhost:8000")
    assert KEY not in answer.text

    assert box.call("PUT", "ports/8000")["url"] == f"http://8000-{box.id}.localhost:{server.port}"
    assert visit(box, Authorization="Bearer app").json()["headers"]["authorization"] == "Bearer app"
    assert (httpx.get(by_path).status_code, visit(box, 8001).status_code) == (ECHOED, 403)
    box.pause()
    assert visit(box).status_code == ECHOED
    box.call("DELETE", "ports/8000")
    box.pause()
    assert (visit(box).status_code, box.state()[0]) == (403, "frozen")


def test_e2b_ingress_settings(server: Server) -> None:
    network = {"allowPublicTraffic": False, "maskRequestHost": "app:${PORT}", "exposeLocalhostPorts": False}
    made = server.http.post("/v2/sandboxes", json={"templateID": "base", "network": network}).json()
    box, token = Box(server, made["sandboxID"]), {"e2b-traffic-access-token": made["trafficAccessToken"]}
    serve_echo(box, "0.0.0.0")
    serve_echo(box, "127.0.0.1", 8001)
    assert visit(box).status_code == 403
    answer = visit(box, **token, **{"X-Access-Token": made["envdAccessToken"]})
    assert answer.json()["headers"]["host"] == "app:8000"
    assert made["trafficAccessToken"] not in answer.text and made["envdAccessToken"] not in answer.text
    closed = visit(box, 8001, **token)
    assert closed.status_code == 502 and "port is not open" in closed.json()["message"]
    box.remove()
    assert visit(box, **token).json()["message"] == "The sandbox was not found"


@pytest.mark.parametrize("path", ["/", "/nested/path?x=1"])
@pytest.mark.parametrize("route", ["host", "path"])
def test_websocket_frames_subprotocol_and_close_code_pass(server: Server, path: str, route: str) -> None:
    box = server.create(public_ports=[8000])
    serve_echo(box)
    base = f"8000-{box.id}.localhost" if route == "host" else f"localhost/api/sandboxes/{box.id}/proxy/8000"
    with connect(
        f"ws://{base}{path}", sock=socket.create_connection(("127.0.0.1", server.port)), subprotocols=["chat"]
    ) as ws:
        assert (ws.subprotocol, ws.recv()) == ("chat", path)
        for message in ["text 語", b"\0\xff"]:
            ws.send(message)
            assert ws.recv() == message
        ws.close(4321, "done")
        assert (ws.close_code, ws.close_reason) == (4321, "done")


def test_events_are_not_buffered_and_a_disconnect_is_passed_on(server: Server, box: Box) -> None:
    serve_echo(box)
    with server.http.stream("GET", f"/api/sandboxes/{box.id}/proxy/8000/events") as events:
        assert next(events.iter_lines()) == "data: first"
    until(lambda: box.run("test -e client-left").code == 0)

import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import pytest
from e2b import Sandbox
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from harness import MIB, until
from harness.server import KEY, Box, Server
from harness.world import DOMAIN, World
from test_ports import ECHOED, serve_echo, visit


@pytest.fixture
def secure(server: Server, world: World) -> Iterator[Server]:
    """The shared server, with TLS on port 443 of every name below the domain."""
    chain, key = world.authority.issue("ingress", f"*.{DOMAIN}")
    flags = [f"--tls-cert={chain}", f"--tls-key={key}", "--tls-listen=127.0.0.1:443", f"--domain={DOMAIN}"]
    with server.running_with(*flags, "--header-timeout=1s"):
        yield server


def link_to(box: Box, port: int = 8000, seconds: float = 600) -> dict[str, Any]:
    return dict(box.call("POST", f"ports/{port}/links", json={"expires_after_seconds": seconds}))


def test_sdk_needs_only_the_domain_over_tls(
    secure: Server, monkeypatch: pytest.MonkeyPatch, world: World
) -> None:
    for name in ["E2B_API_URL", "E2B_SANDBOX_URL"]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("E2B_DOMAIN", DOMAIN)
    network: Any = {"allow_public_traffic": False, "mask_request_host": "app:${PORT}", "https_ports": [8443]}
    sandbox = Sandbox.create(network=network)
    box = Box(secure, sandbox.sandbox_id)
    sandbox.files.write("large", bytes(5 * MIB))
    assert sandbox.commands.run("wc -c <large").stdout == f"{5 * MIB}\n"
    assert len(httpx.get(sandbox.download_url("large")).content) == 5 * MIB

    serve_echo(box)
    url, token = (
        f"https://{sandbox.get_host(8000)}/a?b",
        {"e2b-traffic-access-token": sandbox.traffic_access_token or ""},
    )
    for version in ["HTTP/1.1", "HTTP/2"]:
        with httpx.Client(http2=version == "HTTP/2") as client:
            assert client.get(url).status_code == 403
            answer = client.post(
                url, headers=[*token.items(), ("Cookie", "a=1"), ("Cookie", "b=2")], content=bytes(MIB)
            )
        seen = answer.json()
        assert (answer.http_version, seen["path"], seen["size"]) == (version, "/a?b", MIB)
        wanted = {"host": "app:8000", "cookie": "a=1; b=2", "x-forwarded-proto": "https"}
        assert wanted.items() <= seen["headers"].items() and "Content-Security-Policy" not in answer.headers
    with connect(url.replace("https", "wss"), additional_headers=token, subprotocols=["chat"]) as ws:
        assert ws.recv() == "/a?b"

    box.write("own.pem", b"".join(file.read_bytes() for file in world.certificate))
    box.spawn("openssl s_server -quiet -cert own.pem -port 8443 -www")
    box.await_port(8443)
    assert "s_server" in httpx.get(f"https://{sandbox.get_host(8443)}", headers=token).text


def test_certificate_is_renewed_live_and_strangers_cannot_hold_connections(
    secure: Server, world: World, scratch: Path
) -> None:
    def handshake() -> ssl.SSLSocket:
        stream = socket.create_connection(("127.0.0.1", 443))
        return ssl.create_default_context().wrap_socket(stream, server_hostname=f"api.{DOMAIN}")

    def serial() -> object:
        with handshake() as stream:
            return (stream.getpeercert() or {})["serialNumber"]

    first, (chain, key) = serial(), (world.authority.directory / f"ingress.{it}" for it in ["pem", "key"])
    chain.write_text("half written")
    assert serial() == first
    world.authority.issue("ingress", f"*.{DOMAIN}")
    chain.write_bytes(b"\xef\xbb\xbf" + chain.read_bytes().replace(b"\n", b"\r\n"))
    assert serial() != first
    for files, problem in [
        ((chain, world.certificate[1]), b"does not go with"),
        ((key, key), b"no certificate"),
    ]:
        flags = [f"--tls-cert={files[0]}", f"--tls-key={files[1]}", f"--data-dir={scratch}/unused"]
        assert problem in secure.cli("serve", *flags, check=False).stderr

    head, plain = b"GET /health HTTP/1.1\r\nHost: a\r\n", ("127.0.0.1", secure.port)
    known = socket.create_connection(plain)
    ask = f"GET /api/status HTTP/1.1\r\nHost: a\r\nX-Api-Key: {KEY}\r\n\r\n".encode()
    known.sendall(ask)
    strangers = [
        socket.create_connection(("127.0.0.1", 443)),
        handshake(),
        *(socket.create_connection(plain) for _ in "ab"),
    ]
    for stranger, sent in zip(
        strangers, [b"\x16", head, head + b"\r\n" + head, head + b"X: " + bytes(MIB)], strict=True
    ):
        with suppress(ConnectionError):
            stranger.sendall(sent)
    for stranger in strangers:
        stranger.settimeout(30)
        with stranger, suppress(ConnectionError, ssl.SSLEOFError):
            while stranger.recv(4096):
                pass
    with known:
        assert known.recv(1 << 16).startswith(b"HTTP/1.1 200")
        known.sendall(ask)
        assert known.recv(1 << 16).startswith(b"HTTP/1.1 200")


def test_link_opens_one_port_until_it_expires_or_tokens_are_rotated(server: Server, box: Box) -> None:
    serve_echo(box)
    url = server.cli("port", box.id, "8000", "--link", "10min").stdout.decode().strip()
    query = url.split("?")[1]
    seen = visit(box, path=f"/a?x=1&{query}&y").json()
    assert seen["path"] == "/a?x=1&y" and visit(box, 8001, f"/?{query}").status_code == 403
    assert visit(box, path=f"/?{query.replace('=', '=1')}").status_code == 403

    by_path = f"{server.url}/api/sandboxes/{box.id}/proxy/8000/?{query}"
    assert [httpx.get(by_path, headers={"Accept": it}).status_code for it in ["*/*", "text/html"]] == [
        ECHOED,
        401,
    ]

    # A browser gets a cookie, which the sandbox never sees and which another's page cannot use.
    moved = visit(box, path=f"//else.test/a?{query}", Accept="text/html")
    assert (moved.status_code, moved.headers["Location"]) == (303, "/else.test/a")
    assert moved.headers["Set-Cookie"].startswith(f"{query}; Path=/; HttpOnly")
    assert visit(box, Cookie=f"a=1; {query}").json()["headers"]["cookie"] == "a=1"
    for foreign in [{"Origin": "http://8000-other.localhost"}, {"Sec-Fetch-Site": "same-site"}]:
        assert visit(box, 8000, "/", Cookie=query, **foreign).status_code == 403

    for end, seconds in [(lambda: None, 1), (lambda: box.call("POST", "rotate"), 600)]:
        header = {"Hibernal-Port-Token": link_to(box, seconds=seconds)["token"]}
        stream = socket.create_connection(("127.0.0.1", server.port))
        with connect(
            f"ws://8000-{box.id}.localhost/", sock=stream, additional_headers=header, subprotocols=["chat"]
        ) as ws:
            ws.recv()
            end()
            with pytest.raises(ConnectionClosed):
                ws.recv()
        until(lambda: visit(box, 8000, "/", **header).status_code == 403)  # noqa: B023
    assert visit(box, Cookie=query).status_code == 403


def test_no_key_is_forwarded_and_no_content_gets_the_servers_origin(server: Server, team: Server) -> None:
    sandbox = Sandbox.create()
    box = Box(server, sandbox.sandbox_id)
    serve_echo(box)
    revoked = server.call("POST", "keys", json={})
    server.call("DELETE", f"keys/{revoked['id']}")
    for key in [KEY, team.key, revoked["key"]]:
        headers = [("Authorization", "Bearer app"), ("Authorization", f"bearer  {key}"), ("X-API-Key", key)]
        answer = httpx.get(server.url, headers=[("Host", sandbox.get_host(8000)), *headers])
        assert answer.status_code == ECHOED and key not in answer.text

    box.write("page.html", b"<script>alert(1)</script>")
    box.spawn(r"""python -c "
import socket
for client in iter(socket.create_server(('', 8001)).accept, None):
    client[0].recv(9999)
    client[0].sendall(b'HTTP/1.1 200 OK\r\nClear-Site-Data: *\r\n')
    client[0].sendall(b'Service-Worker-Allowed: /\r\nContent-Length: 0\r\n\r\n')"
    """)
    box.await_port(8001)
    routed = {"E2B-Sandbox-Id": box.id, "E2B-Sandbox-Port": "8001"}
    for answer in [
        httpx.get(f"{server.url}/files?{sandbox.download_url('page.html').split('?')[1]}"),
        server.http.get(f"/api/sandboxes/{box.id}/files?path=page.html"),
        httpx.get(f"{server.url}/api/sandboxes/{box.id}/proxy/8001/"),
        httpx.get(server.url, headers=routed),
        httpx.get(server.url, headers=routed | {"Host": f"8000-{'a' * 21}.localhost"}),
    ]:
        policy = answer.headers["Content-Security-Policy"]
        assert answer.status_code == 200 and policy.startswith("sandbox ") and "same-origin" not in policy
        assert not {"clear-site-data", "service-worker-allowed"} & set(answer.headers)

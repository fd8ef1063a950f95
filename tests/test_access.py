"""Every route, with every kind of key that must not pass."""

import json
import re
from pathlib import Path
from typing import Any

import httpx
import pytest

from harness import ROOT
from harness.server import KEY, Refused, Server
from harness.world import NAME

# What each route needs. `@` is /api/sandboxes/{id}, `%` is /v1/sandboxes/{id}, `envd` is a request with E2B's
# routing headers, and `execd` and `sidecar` are OpenSandbox's two endpoints.
NEEDS = {
    "nothing": "GET /health, GET envd/health, ANY @/proxy/{port}",
    "any key": "GET /api/status, GET /api/openapi.json, POST /v1/metrics/events, ANY /mcp",
    "look": """
        GET /api/sandboxes, GET @, GET @/events, GET @/events/stream, GET @/metrics, GET @/ports/{port},
        GET @/saves, GET @/network, GET @/descendants, GET /api/secrets, GET /api/secrets/{secret},
        GET /api/snapshots, GET /api/snapshots/{name}, GET /api/teams, GET /api/teams/{team},
        GET /api/usage, POST /api/cost, GET /api/overview,
        GET /api/templates, GET /api/builds, GET /api/builds/{build}, GET /api/volumes,
        GET /api/volumes/{name}, GET /api/volumes/{name}/saves,
        GET /sandboxes, GET /v2/sandboxes, GET /sandboxes/{id}, GET /sandboxes/{id}/metrics,
        GET /sandboxes/{id}/logs, GET /snapshots, GET /templates, GET /v2/templates, GET /templates/{name},
        GET /v2/templates/{name}, GET /templates/{name}/builds, GET /templates/{name}/tags,
        GET /templates/aliases/{name}, GET /volumes, GET /volumes/{id}, GET /secrets, GET /secrets/{secret},
        GET /teams,
        GET /v1/sandboxes, GET %, GET %/endpoints/{port}, GET %/diagnostics/{kind}, GET %/networkpolicy,
        GET %/credential-vault, GET %/credential-vault/{list}, GET %/credential-vault/{list}/{name},
        GET /v1/snapshots, GET /v1/snapshots/{name}, GET /v1/templates, GET /v1/templates/{name},
        GET execd/ping, GET execd/metrics, GET execd/metrics/watch, ANY execd/pty,
        ANY execd/v1/isolated/{*rest}, ANY execd/v1/filesystem/{*rest},
        GET sidecar/policy, GET sidecar/credential-vault,
        GET sidecar/credential-vault/{list}, GET sidecar/credential-vault/{list}/{name}""",
    "use": """
        GET @/checkpoints, GET PUT DELETE @/checkpoints/{name}, GET POST @/commands, GET @/commands/{command},
        GET @/commands/{command}/output, GET @/commands/{command}/exit, POST @/commands/{command}/input,
        POST @/commands/{command}/signal, PUT @/commands/{command}/terminal, GET PUT DELETE @/files,
        GET @/files/stat, POST @/files/move, GET POST @/directory, GET PUT @/archive, GET @/watch,
        GET @/operations, GET @/operations/{key}, POST @/operations/{key}/settle, POST @/ports/{port}/links,
        PUT @/hold, POST @/pause, POST @/resume, POST @/saves, POST @/flush, GET @/services,
        GET PUT DELETE @/services/{name}, ANY @/proxy/{port}/, ANY @/proxy/{port}/{*path},
        POST /sandboxes/{id}/connect, POST /v2/sandboxes/{id}/connect, POST /sandboxes/{id}/resume,
        POST /sandboxes/{id}/pause,
        POST %/pause, POST %/resume, ANY %/proxy/{port}, ANY %/proxy/{port}/, ANY %/proxy/{port}/{*path},
        POST DELETE execd/command, GET execd/command/status/{command}, GET execd/command/{command}/logs,
        POST execd/session, DELETE execd/session/{session}, POST execd/session/{session}/run,
        POST execd/files/upload, GET execd/files/download, GET execd/files/info, GET execd/files/search,
        POST execd/files/permissions, POST execd/files/mv, POST execd/files/replace, DELETE execd/files,
        POST DELETE execd/directories, GET execd/directories/list, ANY execd/code, ANY execd/code/{*rest}""",
    "manage": """
        POST /api/sandboxes, PATCH DELETE @, POST @/resize, PUT @/deadline, POST @/undelete,
        PUT DELETE @/ports/{port}, GET @/export, POST /api/imports, PATCH @/network, POST @/rotate,
        PUT @/quarantine, PUT DELETE /api/secrets/{secret}, POST @/snapshots, DELETE /api/snapshots/{name},
        POST @/fork, POST @/rollback, POST @/reset, GET @/diff, GET POST /api/keys, DELETE /api/keys/{key},
        POST /api/bulk/pause, POST /api/bulk/remove, PUT DELETE /api/templates/{name},
        POST /api/templates/{name}/tags, POST /api/builds, DELETE /api/builds/{build},
        GET /api/builds/{build}/log, GET PUT /api/build-files/{hash}, DELETE /api/build-cache,
        POST /api/volumes, PATCH DELETE /api/volumes/{name}, POST /api/volumes/{name}/saves,
        GET PUT DELETE /api/volumes/{name}/files, GET /api/volumes/{name}/directory,
        POST /sandboxes, POST /v2/sandboxes, DELETE /sandboxes/{id}, PUT /sandboxes/{id}/network,
        PUT /sandboxes/{id}/paused-retention, POST /sandboxes/{id}/snapshots, POST /sandboxes/{id}/fork,
        PATCH DELETE /templates/{name}, PATCH /v2/templates/{name}, POST DELETE /templates/tags,
        POST /v3/templates, GET /templates/{name}/files/{hash}, POST /v2/templates/{name}/builds/{build},
        GET /templates/{name}/builds/{build}/status, GET /templates/{name}/builds/{build}/logs,
        POST /sandboxes/{id}/timeout,
        POST /volumes, DELETE /volumes/{id}, POST /secrets, POST DELETE /secrets/{secret},
        POST /v1/sandboxes, DELETE %, POST %/renew-expiration, PATCH %/metadata, POST %/snapshots,
        PUT PATCH DELETE %/networkpolicy, POST PATCH DELETE %/credential-vault, DELETE /v1/snapshots/{name},
        POST /v1/templates, DELETE /v1/templates/{name}, PUT PATCH DELETE sidecar/policy,
        POST PATCH DELETE sidecar/credential-vault""",
    "administer": "DELETE @/quarantine, PATCH /api/teams/{team}, GET /api/teams/{team}/events",
    "operate": """
        POST /api/store/recover, POST /api/store/verify, POST /api/store/gc, POST /api/teams,
        DELETE /api/teams/{team}, GET /metrics""",
    "token": """
        GET envd/envs, GET POST envd/files, POST envd/Start, POST envd/Connect, POST envd/List,
        POST envd/SendInput, POST envd/StreamInput, POST envd/CloseStdin, POST envd/Update,
        POST envd/SendSignal, POST envd/Stat, POST envd/MakeDir, POST envd/Move, POST envd/Remove,
        POST envd/ListDir, POST envd/WatchDir, POST envd/CreateWatcher, POST envd/GetWatcherEvents,
        POST envd/RemoveWatcher, GET PUT /volumecontent/{id}/file, GET POST /volumecontent/{id}/dir,
        GET PATCH DELETE /volumecontent/{id}/path, PUT /template-files""",
}
TABLE = {
    (method, entry.split()[-1].replace("@", "/api/sandboxes/{id}").replace("%", "/v1/sandboxes/{id}")): need
    for need, entries in NEEDS.items()
    for entry in entries.split(",")
    for method in entry.split()[:-1]
}
# With these a request gets as far as looking for what it names.
BODIES: dict[str, Any] = {
    "PATCH /api/volumes/{name}": {"quota_bytes": 1 << 30},
    "POST /api/templates/{name}/tags": {"tags": ["stolen"]},
    "POST /templates/tags": {"target": "hidden-template", "tags": ["stolen"]},
    "DELETE /templates/tags": {"name": "hidden-template", "tags": ["default"]},
    "POST /v2/templates/{name}/builds/{build}": {"fromTemplate": "base"},
    "POST /secrets/{secret}": {"value": "stolen"},
}
# Another team makes one of its own under the same name, or learns that it has none.
OWN = {"PUT /api/secrets/{secret}", "PUT /api/templates/{name}", "PUT /api/build-files/{hash}"}
OWN |= {"GET /templates/{name}/files/{hash}", "GET /api/build-files/{hash}"}
HASH = "ab" * 32
ENDPOINTS = {"execd": 44772, "sidecar": 18080}


def served(server: Server) -> dict[tuple[str, str], str]:
    """Each route, and what its router is nested under."""
    paths = server.call("GET", "openapi.json")["paths"]
    found = {(method.upper(), path): "" for path, methods in paths.items() for method in methods}
    nests = {"envd": "", "process": "/process.Process", "filesystem": "/filesystem.Filesystem"}
    for file in (ROOT / "crates/api/src").rglob("*.rs"):
        text = file.read_text()
        routes = re.findall(r'\.route\(\s*"([^"]+)",\s*((?:\.?\w+\([^()]*\)\s*)+)', text)
        assert len(routes) == len(re.findall(r"(?<!self)\.(?:route|route_service|nest_service)\(", text)), (
            file
        )
        is_e2b, endpoint = (
            file.parent.name == "e2b",
            "sidecar" if file.stem in ["policy", "vault"] else "execd",
        )
        for path, handlers in routes:
            if is_e2b and file.stem in nests:
                path = f"envd{path}"
            elif file.parent.name == "opensandbox" and not re.match("/v1/(?!isolated|filesystem)", path):
                path = endpoint + path
            for method in re.findall(r"(\w+)\([^()]*\)", handlers):
                found[method.upper(), path] = nests.get(file.stem, "")
    return found


class Walker:
    """Makes one of everything in a team, and calls routes on those."""

    def __init__(self, server: Server, root: Path) -> None:
        self.server, self.routes = server, served(server)
        server.cli("template", "import", "hidden-template", str(root))
        server.cli("secret", "set", "hidden-secret", "--host", NAME, input=b"value")
        self.box = server.create(name="hidden-sandbox")
        vault = {"credentials": [{"name": "a", "source": {"value": "hidden value"}}]}
        server.http.post(f"/v1/sandboxes/{self.box.id}/credential-vault", json=vault).raise_for_status()
        self.volume = server.http.post("/volumes", json={"name": "hidden-volume"}).json()
        self.names = {
            "sandboxes": self.box.id,
            "commands": self.box.spawn("true"),
            "snapshots": self.box.snapshot(name="hidden-snapshot", memory=False),
            "builds": server.http.post("/v3/templates", json={"name": "hidden-build"}).json()["buildID"],
            "keys": server.call("POST", "keys", json={})["id"],
            **dict.fromkeys(["volumes", "volumecontent"], self.volume["volumeID"]),
            **dict.fromkeys(["templates", "aliases"], "hidden-template"),
            **dict.fromkeys(["files", "build-files"], HASH),
            **dict.fromkeys(["ports", "proxy", "endpoints"], "8000"),
            "diagnostics": "events",
            "secrets": "hidden-secret",
            "teams": "default",
        }

    def ask(self, method: str, route: str, key: str | None) -> tuple[int, str]:
        route = route.replace("{list}", "credentials")
        path = re.sub(r"([^/]+)/\{\w+\}", lambda it: f"{it[1]}/{self.names.get(it[1], 'a')}", route)
        carriers = {"Authorization": f"Bearer {key}", "X-API-Key": key or "", "X-Access-Token": key or ""}
        headers, query = carriers if key else {}, {}
        if route.startswith("envd"):
            path, headers = self.routes[method, route] + path[4:], headers | {"E2B-Sandbox-Id": self.box.id}
        if port := ENDPOINTS.get(top := route.split("/")[0]):
            # A token would count in place of the key.
            headers.pop("X-Access-Token", None)
            path = f"/v1/sandboxes/{self.box.id}/proxy/{port}{path.removeprefix(top)}"
        if re.search("(file|files|dir|directory|path)$", route):
            query = {"path": "/a"}
        if route == "/template-files":
            query = {"hash": HASH, "expiry": "9999999999", "signature": key or ""}
        body = None if method == "GET" else BODIES.get(f"{method} {route}", {})
        url = self.server.url + re.sub(r"\{\*\w+\}", "a", path)
        request = httpx.Request(method.replace("ANY", "GET"), url, headers=headers, params=query, json=body)
        answer = self.server.http.send(request, stream=True)
        is_endless = route.endswith(("/stream", "/metrics/watch")) and answer.is_success
        text = "" if is_endless else answer.read().decode()
        answer.close()
        return answer.status_code, text

    def view(self) -> list[object]:
        lists = ["snapshots", "templates", "builds", "volumes", "secrets", "keys", "teams/default/events"]
        return [self.box.state(), self.box.events(), *(self.server.call("GET", it) for it in lists)]


@pytest.fixture
def walker(builder: Server, tiny_root: Path, request: pytest.FixtureRequest) -> Walker:
    request.addfinalizer(lambda: builder.cli("secret", "rm", "hidden-secret"))
    return Walker(builder, tiny_root)


def test_every_route_refuses_whoever_lacks_its_right(walker: Walker, team: Server) -> None:
    assert set(walker.routes) == set(TABLE), "list each route under what it needs"
    server, box = walker.server, walker.box
    bystander = server.create()

    def key(**fields: Any) -> str:
        return str(server.call("POST", "keys", json=fields)["key"])

    reader, member = key(role="read_only"), key()
    own, elsewhere = (key(sandbox=it.id, expires_after_seconds=600) for it in [box, bystander])
    before, wrong = walker.view(), []

    def check(who: str, key: str | None, *expected: int, hidden: str = "") -> None:
        status, text = walker.ask(method, route, key)
        if (
            (expected and status not in expected)
            or status in [500, 502, 503]
            or (hidden and re.search(hidden, text))
        ):
            wrong.append(f"{method} {route} with {who}: {status} {text[:200]}")

    for (method, route), need in TABLE.items():
        names_sandbox = "sandboxes/{id}" in route or route.startswith(tuple(ENDPOINTS))
        names_ours = names_sandbox or "{" in route or route == "/templates/tags"
        if need == "nothing":
            check("no key", None, 200, 204, 308)
            continue
        check("no key", None, 401)
        check("a made-up key", KEY.replace("5", "6"), 401)
        if need == "token":
            for who, it in [
                ("an admin key", KEY),
                ("a read-only key", reader),
                ("another team's key", team.key),
            ]:
                check(who, it, 401)
            continue

        if need == "operate":
            check("another team's key", team.key, 403)
        elif names_ours and f"{method} {route}" not in OWN:
            check("another team's key", team.key, 404)
        else:
            check("another team's key", team.key, hidden="" if names_ours else f"hidden|{box.id}")

        if need in ["any key", "look"]:
            # A token ends in a MAC, and a key in 40 digits.
            # This server has no store.
            odd = {"/saves$": 409, "^/mcp": 405, "^/v1/metrics": 204, "^execd/(pty|v1)": 501}
            status = next((status for it, status in odd.items() if re.search(it, route)), 200)
            check(
                "a read-only key",
                reader,
                status,
                hidden=r'(?i)(token|signature|key)":\s*"[^"]*[0-9a-f]{40}|hidden value',
            )
        else:
            check("a read-only key", reader, 403)
        if need in ["administer", "operate"]:
            check("a member's key", member, 403)
        if need != "any key":
            check("another sandbox's key", elsewhere, 404 if names_sandbox else 403)
            if not (names_sandbox and need in ["look", "use"]):
                check("the sandbox's own key", own, 403)
    assert not wrong, "\n".join(wrong)
    assert walker.view() == before


def test_no_field_or_token_reaches_into_another_team(walker: Walker, team: Server) -> None:
    ours, theirs, names = team.create(), walker.box, walker.names
    dockerfile = "FROM base\nCOPY --from=hidden-template /bin/busybox /a"
    for path, body in [
        *(
            ("sandboxes", {"template": it})
            for it in ["hidden-template", "hidden-snapshot", names["snapshots"]]
        ),
        ("sandboxes", {"worker": {"parent": theirs.id}}),
        ("sandboxes", {"network": {"secrets": {"A": "hidden-secret"}}}),
        *(
            ("sandboxes", {"mounts": [{"path": "/a", "source": {"type": "volume", "name": it}}]})
            for it in ["hidden-volume", names["volumes"]]
        ),
        ("volumes", {"name": "copy", "from": names["volumes"]}),
        ("keys", {"sandbox": theirs.id, "expires_after_seconds": 60}),
        ("keys", {"team": "default"}),
        (f"sandboxes/{ours.id}/rollback", {"to": names["snapshots"]}),
    ]:
        answer = team.http.post(f"/api/{path}", json=body)
        assert answer.is_client_error and "not found" in answer.text, (body, answer.text)
    with pytest.raises(Refused, match="not found"):
        ours.call("GET", "diff", params={"from": names["snapshots"]})
    build = team.call("POST", "builds", json={"name": "copy", "dockerfile": dockerfile})["id"]
    assert json.loads(team.http.get(f"/api/builds/{build}/log").text.splitlines()[-1])["state"] == "failed"

    token = team.http.get(f"/sandboxes/{ours.id}").json()["envdAccessToken"]
    volume = team.http.post("/volumes", json={"name": "hidden-volume"}).json()["token"]
    assert walker.ask("GET", "envd/envs", token)[0] == 401
    assert walker.ask("GET", "/volumecontent/{id}/dir", volume)[0] == 401
    assert walker.ask("GET", "/volumecontent/{id}/dir", walker.volume["token"])[0] == 404

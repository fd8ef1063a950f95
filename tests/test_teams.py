import json
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx
import pytest
from e2b import Sandbox

from harness import GIB, MIB, until
from harness.hosts import Hosts
from harness.server import KEY, Box, Refused, Server
from harness.world import PUBLIC, World

SMALL: dict[str, Any] = {"cpus": 1, "memory_bytes": 64 * MIB, "disk_bytes": GIB}


def key_of(server: Server, **fields: Any) -> Server:
    return server.with_key(server.call("POST", "keys", json=fields)["key"])


def status_of(server: Server) -> int:
    return server.http.get("/api/status").status_code


def token_of(server: Server, box: Box) -> str:
    return str(server.http.get(f"/sandboxes/{box.id}").json()["envdAccessToken"])


def opens(box: Box, token: str) -> bool:
    return httpx.get(
        f"{box.server.url}/envs", headers={"E2B-Sandbox-Id": box.id, "X-Access-Token": token}
    ).is_success


def test_teams_have_names_of_their_own_and_acts_are_logged(server: Server, team: Server) -> None:
    member = server.with_key(team.cli("key", "create", "ada").stdout.decode().strip())
    ours, theirs = server.create(name="same"), member.create(name="same")
    assert (ours.info()["owner"], theirs.info()["owner"]) == ("admin", "ada")
    assert [it["id"] for it in team.list()] == [theirs.id] and team.call("GET", "sandboxes/same")[
        "id"
    ] == theirs.id
    assert team.call("GET", "status")["pool"] == "" and len(team.call("GET", "teams")) == 1
    name = theirs.info()["team"]
    with pytest.raises(Refused, match="has sandboxes"):
        server.call("DELETE", f"teams/{name}")
    assert (
        b"more than the quota"
        in server.cli("team", "create", "a", "-t", "base", "--disk=1MiB", check=False).stderr
    )
    with pytest.raises(Refused, match="given only once"):
        server.call("POST", "teams", json={"name": name})
    with pytest.raises(Refused, match="of the default team"):
        team.call("PATCH", f"teams/{name}", json={"quota": {"sandboxes": 1000}})
    with pytest.raises(Refused, match="an admin key"):
        member.call("POST", "keys", json={"role": "admin"})
    with pytest.raises(Refused, match="the server's own key"):
        server.call("DELETE", "keys/admin")
    team.cli("team", "set", "--default-idle", "1h")
    server.cli("key", "revoke", "--team", name, "ada")
    acts = [(event["kind"], event["by"]) for event in team.call("GET", f"teams/{name}/events")]
    assert acts == [
        (kind, "key admin") for kind in ["team_created", "key_created", "team_changed", "key_revoked"]
    ]
    assert b"idle 1h" in team.cli("team", "info").stdout and b"revoked at" in team.cli("key", "ls").stdout
    stored = server.stored()
    assert not any(key.encode() in stored for key in [KEY, team.key, member.key])


def test_revocation_ends_tokens_urls_streams_and_the_keys_that_the_key_made(server: Server, box: Box) -> None:
    member = key_of(server, name="leaver")
    scoped = key_of(member, sandbox=box.id, expires_after_seconds=600)
    token, kept = token_of(member, box), token_of(server, box)
    box.write("file", b"text")
    url = Sandbox.connect(box.id, api_key=member.key).download_url("file")
    signed = f"{server.url}/files?{url.split('?')[1]}"
    assert (
        opens(box, token) and httpx.get(signed).text == "text" and Box(scoped, box.id).out("echo in") == "in"
    )
    reader = box.spawn("head -c 2", stdin=True)
    late = socket.create_connection(("127.0.0.1", server.port))
    head = (
        f"POST /api/sandboxes/{box.id}/commands/{reader}/input HTTP/1.1\r\nHost: a\r\nX-Api-Key: {member.key}"
    )
    late.sendall(f"{head}\r\nContent-Length: 2\r\n\r\na".encode())
    with late, Box(member, box.id).stream("POST", "commands", json={"argv": ["sleep", "600"]}) as lines:
        assert next(lines)["type"] == "started"
        server.cli("key", "revoke", "leaver")
        assert late.recv(99).startswith(b"HTTP/1.1 4")
        with pytest.raises(httpx.RemoteProtocolError):
            next(lines)
    assert (status_of(member), status_of(scoped), httpx.get(signed).status_code) == (401, 401, 401)
    assert not opens(box, token) and opens(box, kept)
    server.cli("rotate", box.id)
    assert not opens(box, kept) and opens(box, token_of(server, box)) and "tokens_rotated" in box.events()


def test_what_an_expiring_key_has_obtained_dies_with_it(server: Server, box: Box) -> None:
    with pytest.raises(Refused, match="needs an expiry"):
        key_of(server, sandbox=box.id)
    timed = Box(server, Sandbox.create(timeout=600).sandbox_id)
    timed.pause()
    Sandbox.connect(
        timed.id, timeout=1, api_key=key_of(server, sandbox=timed.id, expires_after_seconds=60).key
    )
    brief = key_of(server, role="admin", expires_after_seconds=2)
    heir, token = key_of(brief, role="admin"), token_of(brief, box)
    volume = brief.http.post("/volumes", json={"name": "data"}).json()

    def listing() -> int:
        headers = {"Authorization": f"Bearer {volume['token']}"}
        return server.http.get(f"/volumecontent/{volume['volumeID']}/dir?path=/", headers=headers).status_code

    assert opens(box, token) and listing() == 200
    with pytest.raises(httpx.RemoteProtocolError):
        Box(brief, box.id).run("sleep 600")
    assert (status_of(brief), status_of(heir), listing(), opens(box, token)) == (401, 401, 401, False)
    assert timed.state()[0] == "running"


def test_revocation_rotation_and_quarantine_survive_recovery(hosts: Hosts) -> None:
    first = hosts.first()
    admin = first.with_key(
        first.cli("team", "create", "blue", "-t", "base", "--running=7").stdout.decode().strip()
    )
    kept, leaver = key_of(admin), key_of(admin, name="leaver")
    box, suspect = admin.create(), admin.create()
    old = token_of(kept, box)
    box.spawn("sleep 600")
    first.settle()
    with first.gateway.hooked(lambda request: 403 if request.writes("blue/saves/team") else None):
        with pytest.raises(Refused, match="done here, but a recovery would undo it"):
            admin.call("DELETE", "keys/leaver")
        assert status_of(leaver) == 401
    admin.call("DELETE", "keys/leaver")
    box.call("POST", "rotate")
    suspect.call("PUT", "quarantine")
    box.call("PATCH", "network", json={"deny": ["*"]})
    new = token_of(kept, box)

    second = hosts.replace(first)
    admin, box = second.with_key(admin.key), Box(second.with_key(kept.key), box.id)
    assert (status_of(admin), status_of(second.with_key(leaver.key)), second.list()) == (200, 401, [])
    assert not opens(box, old) and opens(box, new) and not box.info()["outbound"]
    views = [json.dumps(it.list()) for it in [admin, key_of(admin, role="read_only")]]
    assert ["sleep 600" in it for it in views] == [True, False]
    with pytest.raises(Refused, match="in quarantine"):
        Box(admin, suspect.id).resume()
    assert admin.call("GET", "teams/blue")["quota"]["running"] == 7
    assert "key_revoked" in [event["kind"] for event in admin.call("GET", "teams/blue/events")]


def test_quotas_hold_under_a_rush_and_on_every_road(server: Server, team: Server) -> None:
    name = team.call("GET", "status")["team"]

    def limit(**quota: int) -> None:
        off = dict.fromkeys(["sandboxes", "running", "cpus", "memory_bytes", "disk_bytes"])
        server.call("PATCH", f"teams/{name}", json={"quota": off | quota})

    def refuses(attempt: Callable[[], object], quota: str) -> None:
        with pytest.raises(Refused, match=f"limit_reached: team {name} has a quota of .*{quota}"):
            attempt()

    limit(sandboxes=3)
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda _: team.http.post("/api/sandboxes", json=SMALL).status_code, range(8))
        assert sorted(answers) == [201] * 3 + [429] * 5
    one, two, three = (Box(team, it["id"]) for it in team.list())
    refuses(one.fork, "3 sandboxes")
    three.remove()
    limit(sandboxes=2)
    refuses(lambda: three.call("POST", "undelete"), "2 sandboxes")

    two.pause("stopped")
    for quota, words in [
        ({"running": 1}, "running"),
        ({"cpus": 1}, "CPUs"),
        ({"memory_bytes": 99 * MIB}, "memory"),
    ]:
        limit(**quota)
        refuses(lambda: two.run("true"), words)
        refuses(lambda: team.create(**SMALL), words)
    refuses(lambda: one.call("POST", "resize", json={"memory_bytes": 128 * MIB}), "memory")
    # A frozen sandbox holds its memory until another needs that.
    one.pause()
    two.resume()
    assert one.state() == ("hibernated", "quota")
    limit(running=0)
    two.roll_back("template")
    assert two.state()[0] == "running"
    limit(cpus=1)
    build = team.call(
        "POST", "builds", json={"name": "built", "dockerfile": "FROM base\nRUN echo has $(nproc)"}
    )
    assert '"has 1"' in team.http.get(f"/api/builds/{build['id']}/log").text

    limit(disk_bytes=team.call("GET", f"teams/{name}")["usage"]["disk_bytes"])
    refuses(lambda: two.call("POST", "resize", json={"disk_bytes": 2 * GIB}), "disk")
    refuses(lambda: team.call("POST", "volumes", json={"name": "data"}), "disk")
    refuses(two.snapshot, "disk")
    assert server.create(**SMALL)


def test_rate_limit_says_when_to_retry_and_spares_other_teams(server: Server, team: Server) -> None:
    name = team.call("GET", "status")["team"]
    server.cli("team", "set", name, "--rate", "2")
    answers = [team.http.get(path) for path in ["/api/sandboxes", "/v2/sandboxes"] * 20]
    assert [answer.status_code for answer in answers[:2]] == [200, 200]
    refused = [answer for answer in answers if answer.status_code == 429]
    assert len({answer.url for answer in refused}) == 2 and status_of(server) == 200
    time.sleep(int(refused[-1].headers["Retry-After"]))
    assert status_of(team) == 200
    server.cli("team", "set", name, "--rate", "off")


def test_team_defaults_fill_in_and_ceilings_cannot_be_passed(team: Server) -> None:
    old = team.create(idle_seconds=0)
    team.cli("team", "set", "--default-retention=1d", "--ceiling-idle=2min", "--ceiling-max-age=7d")
    limits = ["idle_seconds", "retention_seconds", "max_age_seconds"]
    box = team.create()
    assert [box.info()[name] for name in limits] == [120, 86400, 7 * 86400]
    assert [it.info()["idle_seconds"] for it in [old, old.fork()[0]]] == [None, 120]
    for fields in [{"idle_seconds": 0}, {"max_age_seconds": 8 * 86400}]:
        with pytest.raises(Refused, match="is at most"):
            team.create(**fields)
        with pytest.raises(Refused, match="is at most"):
            box.call("PATCH", "", json=fields)
    assert b"is at most 2m" in team.cli("team", "set", "--default-idle=1h", check=False).stderr


def test_bulk_acts_by_label_and_age_on_one_team_and_has_a_dry_run(server: Server, team: Server) -> None:
    def selected(*arguments: str) -> set[str]:
        return set(team.cli(*arguments).stdout.decode().split())

    other = server.create(metadata={"job": "a"})
    one, two, three = (team.create(metadata={"job": job}) for job in "aab")
    assert selected("rm", "--metadata", "job=a", "--dry-run") == {one.id, two.id}
    assert selected("rm", "--older-than", "1h") == set() and len(team.list(state="running")) == 3
    with pytest.raises(Refused, match="or ask for all"):
        team.call("POST", "bulk/remove", json={"select": {}})
    assert selected("pause", "--metadata", "job=b") == {three.id}
    assert selected("pause", "--all") == {one.id, two.id}
    assert selected("rm", "--metadata", "job=a", "--older-than", "1ms") == {one.id, two.id}
    assert [it.state()[0] for it in [one, three, other]] == ["removed", "frozen", "running"]
    assert b"2 sandboxes, with job=a, older than 1ms" in team.cli("team", "events").stdout


def test_full_host_puts_idle_sandboxes_to_sleep_before_it_refuses(
    another_server: Callable[..., Server],
) -> None:
    server = another_server("--max-running=2", "--spares=0")
    busy, idle = server.create(), server.create()
    busy.spawn("sleep 600")
    assert until(lambda: server.http.post("/api/sandboxes", json={"idle_seconds": 0}).is_success)
    assert (busy.state()[0], idle.state()) == ("running", ("frozen", "host_full"))
    with pytest.raises(Refused, match="its limit of 2 sandboxes, and no sandbox is idle"):
        idle.resume()
    server.flags = ()
    server.restart("--min-free-memory=1PiB")
    with pytest.raises(Refused, match="of memory free, and no sandbox is idle"):
        server.create()
    assert (busy.state()[0], idle.state()) == ("running", ("hibernated", "host_full"))


def test_quarantine_shuts_a_sandbox_away_and_lists_what_came_from_it(server: Server, world: World) -> None:
    server.call("POST", "volumes", json={"name": "data"})
    mounts = [{"path": "/data", "source": {"type": "volume", "name": "data"}}]
    box, bystander = server.create(mounts=mounts), server.create()
    box.spawn("exec sleep 600")
    snapshot, fork = box.snapshot(memory=False), box.fork(memory=False)[0]
    grandchild = server.create(template=fork.snapshot(memory=False))
    bystander.roll_back(snapshot)
    server.create()
    scoped, token = key_of(server, sandbox=box.id, expires_after_seconds=600), token_of(server, box)

    member = key_of(server)
    listed = member.cli("quarantine", box.id).stdout.decode()
    found = box.call("GET", "descendants")
    review = found["quarantine"]["snapshot"]
    assert {it["id"] for it in found["sandboxes"]} == {fork.id, grandchild.id, bystander.id}
    assert len(found["snapshots"]) == 3 and all(it in listed for it in [review, snapshot, grandchild.id])
    assert box.state() == ("frozen", "quarantine") and status_of(scoped) == 401 and not opens(box, token)
    server.restart()
    for attempt in [box.resume, box.fork, lambda: box.run("true"), lambda: box.roll_back(snapshot)]:
        with pytest.raises(Refused, match="in quarantine"):
            attempt()
    copy, probe = server.create(template=review), f"curl -s http://{PUBLIC}/hello"
    assert copy.run(probe).code == 7 and copy.run("touch /data/file", user="root").code != 0
    bystander.out("echo evidence >/dev/shm/note")
    other = server.create(template=bystander.call("PUT", "quarantine")["quarantine"]["snapshot"])
    assert other.out("cat /dev/shm/note") == "evidence"

    assert b"needs an admin key" in member.cli("release", box.id, check=False).stderr
    server.cli("release", box.id)
    assert box.out(probe) and box.out("pgrep -c sleep") == "1"

"""A cluster is one product, whichever node is asked."""

import os
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from websockets.sync.client import connect

from harness import MIB, ROOT, until
from harness.interpreter import Python
from harness.nodes import Cluster, Node, states
from harness.server import Box, Refused
from test_mcp import connected


def mounting(*names: str) -> list[dict[str, object]]:
    return [{"path": f"/{name}", "source": {"type": "volume", "name": name}} for name in names]


def test_any_node_answers_for_a_sandbox_with_streams_websockets_and_mcp(cluster: Cluster) -> None:
    owner, other = cluster.pair()
    box = other.adopt(owner.make(name="task", public_ports=[8000]))
    assert Box(other, "task").info()["node"] == owner.id
    assert [(it["id"], it["save_lag_seconds"]) for it in other.list()] == [(box.id, None)]

    box.write("/large", iter([data := os.urandom(12 * MIB)]))
    assert box.read("/large") == data
    command = box.spawn("echo first; cat", stdin=True)
    with box.stream("GET", f"commands/{command}/output?follow=true") as lines:
        assert next(it for it in lines if it["type"] == "stdout")["text"] == "first\n"
        box.call("POST", f"commands/{command}/input", content=b"second\n")
        assert next(lines)["text"] == "second\n"

    box.write("/echo.py", (ROOT / "tests/echo_server.py").read_bytes())
    box.spawn(
        'python -c \'import sys; sys.modules["_hashlib"] = None; exec(open("/echo.py").read())\''
        " 127.0.0.1 8000"
    )
    host = f"8000-{box.id}.localhost"
    until(lambda: httpx.get(other.url, headers={"Host": host}).status_code == 418)
    client = httpx.Client(transport=httpx.HTTPTransport(local_address="127.0.0.9"))
    seen = client.get(f"{other.url}/a%2Fb?c", headers={"Host": host, "Hibernal-Hop": "forged"}).json()
    assert (seen["path"], seen["headers"]["x-forwarded-host"], seen["headers"]["x-forwarded-for"]) == (
        "/a%2Fb?c",
        host,
        "127.0.0.9",
    )
    assert "hibernal-hop" not in seen["headers"]
    with connect(
        f"ws://{host}/", sock=socket.create_connection(("127.0.0.1", other.port)), subprotocols=["chat"]
    ) as ws:
        ws.send("there")
        assert [ws.recv(), ws.recv()] == ["/", "there"]

    with connected(other) as agent:
        assert "through" in agent("run", command="echo through")
    assert httpx.get(f"{other.url}/api/sandboxes/{box.id}/proxy/9/").status_code == 401
    assert httpx.get(f"{other.url}/api/sandboxes/{box.id}/proxy/8000/").status_code == 418


def test_only_a_node_with_the_master_key_is_let_in(cluster: Cluster) -> None:
    node, context = cluster.add(), ssl.create_default_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    stranger = ssl.create_default_context()
    stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
    stranger.load_cert_chain(*cluster.kubernetes.admin)
    for scheme, verify in [("http", context), ("https", context), ("https", stranger)]:
        with pytest.raises(httpx.TransportError):
            httpx.post(f"{scheme}://127.0.0.1:{node.node_port}/", json="catch_up", verify=verify)

    def complaint(unfit: Node) -> str:
        with pytest.raises(RuntimeError) as refusal:
            unfit.start()
        return str(refusal.value)

    (unfit := cluster.prepare()).variables["HIBERNAL_MASTER_KEY"] = "v1:" + "8" * 64
    assert "its nodes have another master key" in complaint(unfit)
    (unfit := cluster.prepare()).command = ("serve",)
    assert "a node needs a supervisor" in complaint(unfit)
    (unfit := cluster.prepare()).flags = ()
    assert "holds a cluster's catalog" in complaint(unfit)
    assert list(states(node)) == [node.id]


def test_new_sandboxes_go_where_there_is_room_and_the_template(cluster: Cluster, tiny_root: Path) -> None:
    one, other = cluster.pair("--max-running=4")
    one.cli("template", "import", "tiny", str(tiny_root))
    assert other.create(template="tiny").info()["node"] == one.id

    def create(_: int) -> str:
        return str(one.create(template="tiny", wake_on_access=False).info()["node"])

    with ThreadPoolExecutor(3) as pool:
        nodes = list(pool.map(create, range(7)))
    assert (nodes.count(one.id), nodes.count(other.id)) == (3, 4)
    with pytest.raises(Refused, match="unavailable: the host runs its limit"):
        create(0)
    until(lambda: not any(it["has_room"] for it in states(one).values()))
    metrics = {it.name: it for it in text_string_to_metric_families(one.http.get("/metrics").text)}
    assert [
        metrics[f"hibernal_{name}"].samples[0].value for name in ["nodes_up", "nodes_with_room", "load_ratio"]
    ] == [2, 0, 1]

    # Both copies go with the last sandbox that needs one.
    other.cli("template", "rm", "tiny")
    one.purge_all()
    until(lambda: len(one.subvolumes("templates")) == len(other.subvolumes("templates")) == 1)
    assert cluster.sql("SELECT COUNT(*) FROM templates") == [(1,)]


def test_sleeper_wakes_at_its_disk_or_moves_with_its_memory_when_that_node_is_full(cluster: Cluster) -> None:
    one, other = cluster.pair("--max-running=1")
    python = Python(box := one.make(idle_seconds=0))
    token = python("(token := os.urandom(9).hex())")
    assert box.out("echo once >>/log; cat /log", env={"HIBERNAL_OP": "key"}) == "once"
    box.pause("hibernated")
    assert other.adopt(box).out("cat /log") == "once" and box.info()["node"] == one.id
    before = box.snapshot()

    box.pause("hibernated")
    until(lambda: states(other).get(one.id, {}).get("has_room"))
    blocker = one.make(wake_on_access=False)
    box.write("/upload", upload := os.urandom(MIB))
    assert (python("token"), box.read("/upload")) == (token, upload)
    assert [box.info()[it] for it in ["node", "generation", "recovery"]] == [other.id, 2, None]
    assert box.run("echo once >>/log; cat /log", env={"HIBERNAL_OP": "key"}).retry == "replayed"
    assert box.events()[-4:] == ["archived", "moved", "downloaded", "restored"]

    # Its snapshot has stayed behind, and works from either node.
    blocker.remove(purge=True)
    box.roll_back(before)
    assert python("token") == token and box.run("test -e /upload").code == 1
    assert box.history()[0].startswith("g1.2-") and box.history()[-1].startswith("g1.1-")
    until(lambda: states(other).get(one.id, {}).get("has_room"))
    assert other.create(template=before).info()["node"] == one.id
    other.purge_all()
    until(
        lambda: (
            [node.subvolumes(kind) for node in (one, other) for kind in ("disks", "snapshots", "images")]
            == [[]] * 6
        )
    )
    until(lambda: not cluster.hosts.bucket.objects("default/saves/s"))


def test_keys_secrets_quotas_and_request_keys_hold_on_every_node_at_once(cluster: Cluster) -> None:
    nodes = one, other = cluster.pair()
    key = one.call(
        "POST", "teams", json={"name": "blue", "templates": ["base"], "settings": {"quota": {"running": 3}}}
    )["key"]
    blues = [node.with_key(key) for node in nodes]
    assert blues[1].call("GET", "status")["team"] == "blue"

    def make_key(number: int) -> str:
        return str(
            blues[number % 2].call("POST", "keys", json={"name": f"k{number}", "role": "member"})["key"]
        )

    def create(number: int) -> Box | None:
        with suppress(Refused):
            return blues[number % 2].create()
        return None

    def retry(number: int) -> str:
        return str(
            nodes[number % 2].call("POST", "sandboxes", json={}, headers={"Idempotency-Key": "k"})["id"]
        )

    with ThreadPoolExecutor(8) as pool:
        members = list(pool.map(make_key, range(8)))
        assert len(blues[0].call("GET", "keys")) == len(blues[1].call("GET", "keys")) == 9
        made = [box for box in pool.map(create, range(8)) if box]
        assert len(made) == blues[1].call("GET", "teams/blue")["usage"]["running"] == 3
        assert len(set(pool.map(retry, range(6)))) == len(other.list()) == 1
    made[0].pause("stopped")
    assert create(0)
    with pytest.raises(Refused, match="quota of 3 running"):
        made[0].resume()

    blues[0].call("DELETE", "keys/k0")
    assert other.with_key(members[0]).http.get("/api/status").status_code == 401
    blues[0].call("PUT", "secrets/token", json={"value": "hunter2"})
    assert [it["name"] for it in blues[1].call("GET", "secrets")] == ["token"]


def test_workers_and_bulk_actions_reach_across_nodes(cluster: Cluster) -> None:
    one, other = cluster.pair()
    parent = one.make()
    worker = other.make(worker={"parent": parent.id})
    outcomes = other.call("POST", "bulk/pause", json={"select": {"all": True}})
    assert len(outcomes) == 2 and {it["state"] for it in one.list()} == {"frozen"}
    parent.remove()
    assert worker.state() == ("purged", "parent_ended")


def test_sandboxes_of_a_volume_run_on_its_node_and_an_unused_one_moves(cluster: Cluster) -> None:
    one, other = cluster.pair()
    for node, name in [(one, "left"), (other, "right")]:
        node.cli("volume", "create", name)
    other.call("PUT", "volumes/left/files", params={"path": "/file"}, content=b"left ")
    left, right = other.create(mounts=mounting("left")), one.create(mounts=mounting("right"))
    assert (left.info()["node"], right.info()["node"]) == (one.id, other.id)
    right.out("echo right >/right/file")
    with pytest.raises(Refused, match="conflict: the volumes .* are in use on different nodes"):
        one.create(mounts=mounting("left", "right"))

    right.pause("hibernated")
    both = other.create(mounts=mounting("left", "right"))
    assert (both.out("cat /left/file /right/file; echo both >>/right/file"), both.info()["node"]) == (
        "left right",
        one.id,
    )
    assert right.out("cat /right/file").split() == ["right", "both"] and right.info()["node"] == one.id
    until(lambda: other.subvolumes("disks") == [])

    # Each of its volumes comes into use on another node while it sleeps.
    for box in (both, right):
        box.pause("hibernated")
    right.remove(purge=True)
    other.cli("volume", "create", "third")
    third = other.make(mounts=mounting("third"))
    holder = other.make(mounts=mounting("third", "right"))
    with pytest.raises(Refused, match="conflict: the volumes .* are in use on different nodes"):
        both.resume()
    for box in (left, third):
        box.pause("hibernated")
    (fork,) = both.fork()
    assert {box.info()["node"] for box in (both, fork, holder)} == {other.id}


def test_snapshot_with_files_that_are_not_saved_is_used_on_its_node_and_kept_if_that_returns(
    cluster: Cluster,
) -> None:
    one, other = cluster.pair()
    (box := one.make(leave_out=["/unsaved"])).out("echo kept >/unsaved")
    snapshot = box.snapshot()
    box.remove(purge=True)
    (made := other.create(template=snapshot)).out("test -e /unsaved")
    assert made.info()["node"] == one.id
    made.remove(purge=True)
    one.settle()

    one.kill()
    until(lambda: list(states(other)) == [other.id])
    assert other.create(template=snapshot).run("test -e /unsaved").code == 1
    one.start()
    until(lambda: states(other).get(one.id, {}).get("has_room"))
    (kept,) = (it["id"] for it in other.call("GET", "snapshots")["snapshots"] if it["id"] != snapshot)
    assert other.create(template=kept).out("cat /unsaved") == "kept"


def test_build_is_made_on_one_node_whichever_is_asked(cluster: Cluster, tmp_path: Path) -> None:
    nodes = cluster.pair()
    (tmp_path / "Dockerfile").write_text(
        "FROM base\nCOPY file /file\nRUN cat /proc/sys/kernel/random/uuid >/random\n"
    )
    (tmp_path / "file").write_text("copied")
    for number, node in enumerate(nodes):
        node.cli("template", "build", f"built{number}", str(tmp_path))
    first, second = (
        nodes[0].create(template=f"built{number}").out("cat /file /random") for number in range(2)
    )
    assert first == second and first.startswith("copied")
    assert [it["state"] for it in nodes[1].call("GET", "builds")] == ["ready", "ready"]
    nodes[0].cli("gc")
    assert nodes[1].report("verify")["damaged"] == []

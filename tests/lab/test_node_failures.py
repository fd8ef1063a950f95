"""What a cluster does when a node, or something that all of them need, stops or goes away."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import kernel, until
from harness.effects import Effects
from harness.hosts import Hosts
from harness.interpreter import Python
from harness.nodes import LEASE, MASTER_KEY, Cluster, Node, states
from harness.server import Box, Refused

#: It notes the time, twenty times a second.
CLOCK = 'python -c \'import time\nwhile 1: print(time.time(), file=open("/clock", "a")); time.sleep(0.05)\''


def ticks(box: Box) -> list[float]:
    return [float(line) for line in box.read("/clock").split()]


def leases(cluster: Cluster) -> list[str]:
    found = cluster.kubernetes.get("leases", f"--selector=hibernal.dev/cluster={cluster.name}")["items"]
    return sorted(lease["spec"].get("holderIdentity", "") for lease in found)


def is_frozen(node: Node) -> bool:
    files = [
        path
        for root in kernel.cgroup_roots(node.owner)
        for name in ("freezer.state", "cgroup.freeze")
        if (path := root / name).exists()
    ]
    return files[0].read_text().strip() in ("FROZEN", "1")


def test_crashed_server_is_started_again_and_a_pod_that_returns_in_time_keeps_its_disks(
    cluster: Cluster,
) -> None:
    one, other = cluster.pair("--lease=30s")
    running, sleeper = (other.adopt(one.make(leave_out=["/unsaved"])) for _ in range(2))
    pythons = [Python(running), Python(sleeper)]
    tokens = [python("(token := os.urandom(9).hex())") for python in pythons]
    running.out("echo kept >/unsaved")
    sleeper.pause("hibernated")

    one.crash()
    assert pythons[0]("token") == tokens[0]

    # A request that waits counts once.
    other.cli("team", "set", "default", "--rate=3")
    one.kill()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(running.out, "cat /unsaved")
        time.sleep(3)
        one.start()
        assert waiting.result() == "kept"
    one.cli("team", "set", "default", "--rate=off")
    assert pythons[1]("token") == tokens[1]
    assert [(it["node"], it["generation"]) for it in other.list()] == [(one.id, 1)] * 2
    assert running.info()["recovery"]["reason"] == "guest_died"


def test_node_whose_server_keeps_failing_loses_its_sandboxes_to_another(cluster: Cluster) -> None:
    broken, other = cluster.pair()
    (box := other.adopt(broken.make())).out("echo kept >/file")
    box.save()
    # It fails on this after it has joined.
    (guests := broken.directory / "guests").rename(aside := broken.directory / "aside")
    guests.touch()
    broken.crash()
    until(lambda: other.list()[0]["node"] == other.id, 120)
    assert box.out("cat /file") == "kept"
    guests.unlink()
    aside.rename(guests)
    broken.destroy()


def test_all_that_a_dead_node_had_goes_to_another(cluster: Cluster, effects: Effects) -> None:
    dying, other = cluster.pair()
    dying.cli("volume", "create", "data")
    running = other.adopt(
        dying.make(
            wake_on_access=False, mounts=[{"path": "/data", "source": {"type": "volume", "name": "data"}}]
        )
    )
    sleeper, removed, ephemeral = (
        other.adopt(dying.make(**it)) for it in [{}, {}, {"lifetime_seconds": 999}]
    )
    running.out(effects.command("done") + "; echo shared >/data/file", env={"HIBERNAL_OP": "done"})
    running.spawn(effects.command("open") + "; sleep 999", env={"HIBERNAL_OP": "open"})
    token = (python := Python(sleeper))("(token := os.urandom(9).hex())")
    snapshot = sleeper.snapshot()
    sleeper.pause("hibernated")
    removed.out("echo back >/file")
    removed.remove()
    until(lambda: effects.counts["open"])
    running.save()
    dying.settle()
    # Only the catalog hears of this.
    dying.gateway.hook = lambda _: 503
    running.call("PATCH", "", json={"metadata": {"late": "yes"}})
    dying.destroy()

    # Nobody has to ask for it.
    until(
        lambda: (
            {it["id"]: (it["state"], it["node"]) for it in other.list()}[running.id] == ("running", other.id)
        )
    )
    info = running.info()
    assert (info["recovery"]["reason"], info["metadata"]) == ("host_lost", {"late": "yes"})
    assert running.out("cat /done /data/file").split() == ["ran", "shared"]
    assert (
        running.run(effects.command("done") + "; echo shared >/data/file", env={"HIBERNAL_OP": "done"}).retry
        == "replayed"
    )
    with pytest.raises(Refused, match="outcome_unknown"):
        running.run(effects.command("open") + "; sleep 999", env={"HIBERNAL_OP": "open"})
    assert effects.counts == {"done": 1, "open": 1}

    until(lambda: leases(cluster) == [other.id] == list(states(other)))
    assert (python("token"), sleeper.info()["recovery"]) == (token, None)
    assert ephemeral.state() == ("purged", "host_lost")
    removed.call("POST", "undelete")
    assert removed.out("cat /file") == "back"
    assert other.create(template=snapshot).info()["recovery"] is None
    other.cli("gc")
    assert other.report("verify")["damaged"] == []


def test_node_that_is_cut_off_freezes_first_and_on_its_return_keeps_what_was_unsaved(
    cluster: Cluster,
) -> None:
    cut, other = cluster.pair()
    box, purged = other.adopt(cut.make()), other.adopt(cut.make())
    for it in (box, purged):
        it.spawn(CLOCK)
        until(lambda it=it: it.run("test -s /clock").code == 0)
        it.save()

    # One commit is still on its way when the node is fenced.
    with cut.gateway.stalling(lambda request: request.writes(f"saves/sandbox/{box.id}")) as late:
        until(lambda: late)
        cut.to_kubernetes.is_cut = True
        until(lambda: is_frozen(cut))
        assert cut.http.get("/health?ready").status_code == 503
        with pytest.raises(Refused, match="unavailable: the node cannot renew its Lease"):
            cut.adopt(box).out("true")
        until(lambda: all(it["node"] == other.id and it["state"] == "running" for it in other.list()))
        with pytest.raises(Refused, match="unavailable"):
            cut.adopt(box).run("echo twice >/twice", env={"HIBERNAL_OP": "key"})
    until(lambda: late[0].key in cluster.hosts.bucket.objects())
    assert late[0].key.split("/")[-1] not in box.history()
    saved, began = ticks(box)[-1], time.time()
    purged.remove(purge=True)

    cut.cut(False)
    until(lambda: states(other).get(cut.id, {}).get("has_room"))
    (kept,) = other.call("GET", "snapshots")["snapshots"]
    assert kept["name"].startswith(f"unsaved-{box.id}") and "superseded" in box.events()
    assert saved < ticks(other.create(template=kept["id"]))[-1] < began - LEASE / 8
    assert cut.adopt(box).info()["node"] == other.id and not {box.id, purged.id} & kernel.sandboxes(cut.owner)


def test_outage_of_kubernetes_moves_nothing_however_long(cluster: Cluster) -> None:
    nodes = one, other = cluster.pair()
    python = Python(box := other.adopt(one.make()))
    token = python("(token := os.urandom(9).hex())")
    for node in nodes:
        node.to_kubernetes.is_cut = True
    until(lambda: "cannot renew" in one.log.read_text())
    assert python("token") == token
    until(lambda: is_frozen(one) and is_frozen(other))
    time.sleep(LEASE / 2)

    # The node that is back first has not seen the other's Lease run out.
    other.to_kubernetes.is_cut = False
    until(lambda: not is_frozen(other))
    one.to_kubernetes.is_cut = False
    until(lambda: not is_frozen(one))
    assert (python("token"), box.info()["generation"]) == (token, 1)


@pytest.mark.parametrize("away", ["catalog", "store"])
def test_commands_go_on_while_the_catalog_or_the_store_is_away(cluster: Cluster, away: str) -> None:
    nodes = one, other = cluster.pair()
    box, archived = other.adopt(one.make()), other.adopt(one.make())
    archived.pause("archived")
    command = box.spawn("cat", stdin=True)
    with box.stream("GET", f"commands/{command}/output?follow=true") as lines:
        next(lines)
        for node in nodes:
            node.to_catalog.is_cut = away == "catalog"
            node.gateway.hook = lambda _: 503 if away == "store" else None
        until(lambda: away == "store" or other.http.get("/api/sandboxes").status_code == 503)
        for attempt in [archived.resume, lambda: box.run("true", env={"HIBERNAL_OP": "key"})]:
            with pytest.raises(Refused, match="unavailable") as refusal:
                attempt()
            assert refusal.value.status == 503
        one.adopt(box).call("POST", f"commands/{command}/input", content=b"still here")
        assert next(lines)["text"] == "still here"
    for node in nodes:
        node.cut(False)
    until(lambda: all(node.http.get("/api/sandboxes").is_success for node in nodes))
    assert archived.out("echo back") == "back" and box.run("true", env={"HIBERNAL_OP": "key"}).retry is None


def test_stopping_node_sends_away_what_runs_and_leaves_its_sleepers_to_whoever_asks(cluster: Cluster) -> None:
    leaving, other = cluster.pair()
    running = other.adopt(leaving.make(wake_on_access=False, timeout_seconds=900))
    undumpable, asked, left = (other.adopt(leaving.make()) for _ in range(3))
    ephemeral = other.adopt(leaving.make(lifetime_seconds=900))
    pythons = {box.id: Python(box) for box in (running, asked, left, ephemeral)}
    tokens = {id: python("(token := os.urandom(9).hex())") for id, python in pythons.items()}
    keyed = running.spawn("read line; echo $line", stdin=True, env={"HIBERNAL_OP": "key"})
    Python(undumpable)(
        "import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN);"
        "stuck = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW);"
        "stuck.send(b'\\x14\\0\\0\\0\\x12\\0\\x01\\x03' + bytes(12))"
    )
    undumpable.out("echo last >/file")
    for box in (asked, left):
        box.pause("hibernated")
    deadline = running.info()["deadline"]
    leaving.stop()

    until(lambda: [it["id"] for it in other.list(state="running")] == [undumpable.id, running.id])
    assert (running.info()["deadline"], running.info()["recovery"]) == (deadline, None)
    running.call("POST", f"commands/{keyed}/input", content=b"carried on\n")
    assert running.run("read line; echo $line", env={"HIBERNAL_OP": "key"}).stdout == b"carried on\n"
    assert (undumpable.info()["recovery"]["reason"], undumpable.out("cat /file")) == (
        "cannot_hibernate",
        "last",
    )
    assert pythons[asked.id]("token") == tokens[asked.id] and states(other)[leaving.id]["state"] == "away"

    leaving.start()
    assert {id: python("token") for id, python in pythons.items()} == tokens
    assert [box.info()["node"] for box in (asked, left, ephemeral)] == [other.id, leaving.id, leaving.id]
    until(lambda: len(leaving.subvolumes("disks")) == 2)
    assert other.call("GET", "snapshots")["snapshots"] == []


@pytest.mark.parametrize("step", ["move.archived", "move.handed"])
def test_crash_during_a_move_loses_nothing(cluster: Cluster, step: str) -> None:
    leaving, other = cluster.pair("--lease=30s")
    leaving.kill()
    leaving.start(crash_at=step)
    until(lambda: states(leaving).get(leaving.id, {}).get("has_room"))
    python = Python(other.adopt(leaving.make(wake_on_access=False)))
    token = python("(token := os.urandom(9).hex())")
    leaving.process.terminate()
    assert leaving.process.wait() == 1
    leaving.start()
    assert python("token") == token


def test_single_server_becomes_a_cluster_which_is_recovered_from_its_store_alone(
    hosts: Hosts, cluster: Cluster
) -> None:
    single = hosts.empty(HIBERNAL_MASTER_KEY=MASTER_KEY)
    single.cli("template", "import", "base", str(hosts.root))
    (box := single.create(env={"KEPT": "yes"})).out("echo single >/file")
    box.pause("hibernated")
    single.stop()
    single.cli(f"--data-dir={single.directory}", "catalog", "move", cluster.catalog)

    nodes = [cluster.add(), cluster.add()]
    until(lambda: nodes[0].list()[0]["node"] in {node.id for node in nodes})
    assert nodes[0].adopt(box).out("echo $KEPT >>/file; cat /file").split() == ["single", "yes"]
    nodes[1].adopt(box).save()
    for node in nodes:
        node.destroy()

    anew = Cluster(hosts, cluster.kubernetes, cluster.postgres)
    first, second = anew.add(), anew.add()
    first.cli("recover")
    until(lambda: second.store()["generation"] == 3)
    assert second.adopt(box).out("cat /file; echo $KEPT").split() == ["single", "yes", "yes"]
    assert second.create().save().startswith("g3.1-")

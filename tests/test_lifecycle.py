import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from e2b import Sandbox, SandboxState, TimeoutException

from harness import GIB, MIB, kernel, until
from harness.server import KEY, Box, Refused, Server

TREE = """python -c 'import json, pathlib
print(json.dumps({str(p): p.read_text() for p in pathlib.Path().rglob("*") if p.is_file()}))'"""


@pytest.mark.parametrize("depth", ["frozen", "stopped"])
def test_unsynced_edits_survive_every_round_of_pause_and_resume(box: Box, depth: str) -> None:
    dice, model = random.Random(1), {}
    for round in range(20):
        script = ["set -e"]
        for step in range(8):
            name, text = f"d{dice.randrange(3)}/f{dice.randrange(6)}", f"{round}.{step};"
            match dice.choice(["create", "create", "append", "delete"]):
                case "create":
                    script.append(f"mkdir -p {name[:2]}; printf '{text}' >{name}")
                    model[name] = text
                case "append" if name in model:
                    script.append(f"printf '{text}' >>{name}")
                    model[name] += text
                case _:
                    script.append(f"rm -f {name}")
                    model.pop(name, None)
        box.out("\n".join(script), cwd="/workspace")
        box.pause(depth)
        box.resume()
        assert json.loads(box.out(TREE, cwd="/workspace")) == model


@pytest.mark.parametrize("keep_memory", [True, False])
def test_pause_at_the_deadline_keeps_every_acknowledged_write(server: Server, keep_memory: bool) -> None:
    sandbox = Sandbox.create(lifecycle={"on_timeout": {"action": "pause", "keep_memory": keep_memory}})
    sandbox.files.write("log/0", "0")
    sandbox.set_timeout(2)
    acknowledged = 0
    with suppress(Exception):
        for number in range(1, 100_000):
            sandbox.files.write(f"log/{number}", str(number))
            acknowledged = number
    assert Box(server, sandbox.sandbox_id).state() == ("frozen" if keep_memory else "stopped", "deadline")
    found = sandbox.connect().commands.run(f"cd log; seq 0 {acknowledged} | xargs awk 1").stdout
    assert acknowledged > 0 and found.split() == [str(number) for number in range(acknowledged + 1)]


def test_frozen_processes_stand_still_and_then_carry_on(box: Box) -> None:
    box.spawn("while :; do date +%s.%N >>ticks; sleep 0.02; done")
    boot = box.boot_id()
    until(lambda: box.out("cat ticks || true"))
    box.pause()
    paused = time.time()
    time.sleep(1)
    resumed = time.time()
    box.resume()
    until(lambda: float(box.out("tail -n 1 ticks")) > resumed)
    assert [tick for tick in map(float, box.out("cat ticks").split()) if paused < tick < resumed] == []
    assert box.boot_id() == boot
    assert box.events() == ["created", "frozen", "thawed"]


def test_stopped_sandbox_holds_nothing_and_boots_afresh(server: Server, box: Box) -> None:
    command, boot = box.spawn("sleep 1000"), box.boot_id()
    box.pause("stopped")
    assert box.id not in kernel.sandboxes(server.owner)
    assert box.call("GET", f"commands/{command}")["exit"]["reason"] == "interrupted"
    assert box.boot_id() != boot
    assert box.state() == ("running", "accessed")
    assert (box.info()["boots"], box.info()["recovery"]) == (2, None)


def test_races_and_dropped_clients_leave_a_sandbox_usable_and_removable(server: Server) -> None:
    def hang_up(box: Box, verb: str) -> None:
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            head = f"POST /api/sandboxes/{box.id}/{verb} HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\n\r\n"
            client.sendall(head.encode())
            time.sleep(0.001)

    def jostle(box: Box, seed: int) -> None:
        dice = random.Random(seed)
        actions = [box.pause, box.resume, lambda: box.pause("stopped"), lambda: box.run("echo x >>file")]
        actions += [lambda: hang_up(box, "pause"), lambda: hang_up(box, "resume")]
        for _ in range(25):
            try:
                dice.choice(actions)()
            except Refused as refusal:
                assert refusal.code in ("interrupted", "sandbox_not_found")

    for round in range(3):
        box = server.create()
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(jostle, [box] * 4, range(round * 8, round * 8 + 4)))
            box.pause()
            box.resume()
            assert box.out("echo alive") == "alive"
            rivals = threads.map(jostle, [box] * 4, range(round * 8 + 4, round * 8 + 8))
            box.remove()
            list(rivals)
        assert box.state() == ("removed", "requested")
        assert box.id not in kernel.sandboxes(server.owner)


def test_paused_sandbox_outlives_its_old_deadline(server: Server) -> None:
    sandbox = Sandbox.create(timeout=5)
    sandbox.pause()
    server.restart()
    later = server.create(timeout_seconds=10, on_deadline="remove")
    until(lambda: later.state() == ("removed", "deadline"))
    assert sandbox.connect().commands.run("echo back").stdout == "back\n"


def test_deadline_that_passed_during_an_outage_pauses_and_never_removes(server: Server) -> None:
    box = server.create()
    box.call("PUT", "deadline", json={"timeout_seconds": 2, "on_deadline": "remove"})
    server.kill()
    time.sleep(2)
    server.start()
    until(lambda: box.state() == ("frozen", "deadline_during_outage"))


def test_e2b_timeout_kills_but_the_disk_can_be_brought_back(server: Server) -> None:
    sandbox = Sandbox.create()
    sandbox.files.write("work", "precious")
    sandbox.set_timeout(0)
    until(lambda: not sandbox.is_running())
    box = Box(server, sandbox.sandbox_id)
    assert box.state() == ("removed", "deadline")
    box.call("POST", "undelete")
    assert sandbox.connect().files.read("work") == "precious"


def test_connecting_extends_a_deadline_but_never_gives_one(server: Server, box: Box) -> None:
    box.pause()
    Sandbox.connect(box.id, timeout=1)
    assert box.info()["deadline"] is None
    timed = server.create(timeout_seconds=100)
    first = timed.info()["deadline"]
    Sandbox.connect(timed.id, timeout=1)
    assert timed.info()["deadline"] == first
    Sandbox.connect(timed.id, timeout=1000)
    assert timed.info()["deadline"] > first


def test_paused_e2b_sandbox_stays_paused_unless_the_operator_says_otherwise(server: Server) -> None:
    sandbox = Sandbox.create()
    sandbox.pause()
    with pytest.raises(TimeoutException, match="was not found"):
        sandbox.commands.run("true")
    with server.running_with("--e2b-persist"):
        sandbox = Sandbox.create(timeout=1)
        until(lambda: sandbox.get_info().state == SandboxState.PAUSED)
        assert not sandbox.is_running()
        assert sandbox.commands.run("echo awake").stdout == "awake\n"


def test_removed_sandbox_comes_back_until_it_is_purged(server: Server) -> None:
    box = server.create(name="work")
    box.write("file", b"kept")
    box.remove()
    assert server.list() == []
    with pytest.raises(Refused, match="sandbox_not_found.*undelete"):
        box.out("true")
    heir = server.create(name="work")
    assert box.call("POST", "undelete")["name"] is None
    assert box.read("file") == b"kept"
    assert Box(server, "work").info()["id"] == heir.id
    box.remove(purge=True)
    with pytest.raises(Refused, match="purged"):
        box.call("POST", "undelete")
    assert box.events() == ["created", "removed", "undeleted", "booted", "purged"]


def test_removed_sandbox_is_purged_when_its_period_ends(server: Server) -> None:
    with server.running_with("--undelete-period=1s"):
        box = server.create()
        box.remove()
        until(lambda: box.state() == ("purged", "retention_ended"))


def test_ephemeral_sandbox_ends_at_its_lifetime_even_while_paused(server: Server) -> None:
    box = server.create(lifetime_seconds=3)
    box.pause()
    until(lambda: box.state() == ("purged", "lifetime_ended"))
    until(lambda: box.id not in kernel.sandboxes(server.owner))
    other = server.create(lifetime_seconds=1000)
    other.remove()
    assert other.state() == ("purged", "requested")


def test_resize_applies_at_once_and_refuses_what_would_not_fit(server: Server) -> None:
    box = server.create(cpus=1, memory_bytes=64 * MIB, disk_bytes=32 * MIB)
    hog, fill = "python -c 'b\"x\" * (200 << 20)'", "head -c 100M /dev/zero >big"
    assert (box.out("nproc"), box.run(hog).reason, box.run(fill).code) == ("1", "out_of_memory", 1)
    box.call("POST", "resize", json={"cpus": 2, "memory_bytes": GIB, "disk_bytes": GIB})
    assert (box.out("nproc"), box.run(hog).code, box.run(fill).code) == ("2", 0, 0)
    box.out("head -c 100M /dev/zero >/dev/shm/big")
    for size in ["memory_bytes", "disk_bytes"]:
        with pytest.raises(Refused, match="invalid: the sandbox uses"):
            box.call("POST", "resize", json={size: 64 * MIB})
        assert box.info()[size] == GIB


def test_lists_filter_and_page_without_gaps_while_sandboxes_come_and_go(server: Server) -> None:
    boxes = [server.create(metadata={"parity": str(number % 2), "a=b c": "&%"}) for number in range(7)]
    boxes[0].pause()
    page = server.call("GET", "sandboxes", params={"limit": 3})
    seen = page["sandboxes"]
    boxes[4].remove()
    server.create()
    while page["next"]:
        page = server.call("GET", "sandboxes", params={"limit": 3, "after": page["next"]})
        seen += page["sandboxes"]
    assert [found["id"] for found in seen] == [box.id for box in reversed(boxes)]
    even = server.list(metadata="parity=0", state="running")
    assert [found["id"] for found in even] == [boxes[6].id, boxes[2].id]

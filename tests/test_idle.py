"""Sleeping when idle, waking on access, and the limits on a sandbox's age."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta

import httpx
import pytest
from e2b import Sandbox

from harness import until
from harness.server import Box, Server
from harness.world import PUBLIC


def await_sleep(box: Box) -> None:
    until(lambda: box.state() == ("frozen", "idle"))


def test_silent_command_is_activity_and_polling_is_not(server: Server) -> None:
    box = server.create(idle_seconds=2)
    command = box.spawn("sleep 10")
    assert box.info()["awake"] == {"because": "command", "until": None}
    sandbox = Sandbox.connect(box.id)

    def asleep_despite_polling() -> bool:
        sandbox.get_info(), sandbox.get_metrics(), box.call("GET", "commands"), box.call("GET", "services")
        return not sandbox.is_running()

    until(asleep_despite_polling)
    ended = box.call("GET", f"commands/{command}")["exit"]
    slept = datetime.fromisoformat(box.info()["changed_at"]) - datetime.fromisoformat(ended["at"])
    assert (ended["code"], box.events()) == (0, ["created", "frozen"]) and slept >= timedelta(seconds=2)


@pytest.mark.parametrize(
    ("cause", "script"),
    [
        ("cpu", "while [ -e go ]; do :; done"),
        ("network", f"while [ -e go ]; do echo >/dev/udp/{PUBLIC}/9; read -t 0.3 <>fifo; done"),
    ],
    ids=["cpu", "network"],
)
def test_work_in_the_background_keeps_a_sandbox_awake(server: Server, cause: str, script: str) -> None:
    box = server.create(idle_seconds=2)
    box.out(f"touch go; mkfifo fifo; bash -c '{script}' >/dev/null 2>&1 &")
    time.sleep(4)
    assert (box.info()["awake"]["because"], box.events()) == (cause, ["created"])
    box.out("rm go")
    await_sleep(box)


def test_request_in_flight_keeps_a_sandbox_awake(server: Server) -> None:
    box = server.create(idle_seconds=1)
    with box.stream("GET", "watch?path=/workspace") as lines:
        next(lines)
        time.sleep(3)
        assert (box.info()["awake"]["because"], box.events()) == ("request", ["created"])
    await_sleep(box)


@pytest.mark.parametrize("inside", [False, True])
def test_hold_keeps_a_sandbox_awake_until_it_expires(server: Server, inside: bool) -> None:
    box, began = server.create(idle_seconds=1), time.time()
    box.out("hibernal keep-awake 4s") if inside else server.cli("keep-awake", box.id, "4s")
    assert box.info()["awake"]["because"] == "hold"
    await_sleep(box)
    assert datetime.fromisoformat(box.info()["changed_at"]).timestamp() >= began + 4


def test_service_that_is_merely_up_sleeps_and_a_visitor_wakes_it(server: Server) -> None:
    with server.running_with("--hibernate-after=0s"):
        box = server.create(idle_seconds=2, public_ports=[8000])
        box.write("index.html", b"served")
        box.call("PUT", "services/web", json={"argv": ["python", "-m", "http.server", "8000"]})
        box.await_port(8000)
        until(lambda: box.state()[0] == "hibernated")
        assert httpx.get(server.url, headers={"Host": f"8000-{box.id}.localhost"}).text == "served"
        assert box.events() == ["created", "frozen", "hibernated", "restored"]


def test_no_call_is_lost_to_a_sandbox_that_keeps_dozing_off(server: Server) -> None:
    def visit(box: Box, gap: float) -> None:
        for number in range(20):
            time.sleep(gap)
            assert box.out(f"echo {number}") == str(number)

    boxes = [server.create(idle_seconds=0.001) for _ in range(4)]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(visit, boxes, [0.1, 0.16, 0.24, 0.25]))
    assert all("thawed" in box.events() for box in boxes)


def test_defaults_follow_the_api_and_can_be_changed(server: Server, box: Box) -> None:
    limits = ["idle_seconds", "retention_seconds", "max_age_seconds"]
    assert [box.info()[limit] for limit in limits] == [300, None, None]
    assert Box(server, Sandbox.create().sandbox_id).info()["idle_seconds"] is None
    server.cli("set", box.id, "--idle=off", "--retention=2d")
    assert [box.info()[limit] for limit in limits] == [None, 2 * 86400, None]
    sandbox = Sandbox.create(metadata={"hibernal.idle": "1s"})
    await_sleep(Box(server, sandbox.sandbox_id))
    assert sandbox.commands.run("echo awake").stdout == "awake\n"


def test_retention_counts_from_the_last_pause_and_removal_can_be_undone(server: Server) -> None:
    box = server.create(retention_seconds=3)
    box.pause()
    box.resume()
    time.sleep(3.5)
    box.write("file", b"kept")
    box.pause("hibernated")
    until(lambda: box.state() == ("removed", "retention_ended"))
    box.call("POST", "undelete")
    assert box.read("file") == b"kept"


def test_maximum_age_removes_a_sandbox_once(server: Server) -> None:
    box = server.create(max_age_seconds=1)
    until(lambda: box.state() == ("removed", "max_age"))
    assert box.call("POST", "undelete")["max_age_seconds"] is None


def test_e2b_paused_retention(server: Server) -> None:
    made = server.http.post(
        "/v2/sandboxes", json={"templateID": "base", "pausedRetentionSeconds": 7200}
    ).json()
    url = f"/sandboxes/{made['sandboxID']}"
    assert server.http.get(url).json()["expiresAt"] is None
    server.http.post(f"{url}/pause")
    info = server.http.get(url).json()
    assert datetime.fromisoformat(info["expiresAt"]) - datetime.fromisoformat(info["endAt"]) == timedelta(
        hours=2
    )
    assert server.http.put(f"{url}/paused-retention", json={"pausedRetentionSeconds": 5}).status_code == 400
    assert (
        server.http.put(f"{url}/paused-retention", json={"pausedRetentionSeconds": None}).status_code == 204
    )
    assert server.http.get(url).json()["expiresAt"] is None

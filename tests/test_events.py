"""The event log, the status file, and what is kept of commands."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from e2b import Sandbox

from harness import MIB, until
from harness.hosts import Hosts
from harness.server import Box, Server

STATUS = "/dev/.hibernal/status.json"


def events(box: Box, after: int = 0) -> list[dict[str, Any]]:
    return list(box.call("GET", "events", params={"after": after}))


def test_events_say_why_and_who_asked(server: Server) -> None:
    sandbox = Sandbox.create(metadata={"hibernal.idle": "1s"})
    box = Box(server, sandbox.sandbox_id)
    until(lambda: box.state()[0] == "frozen")
    sandbox.commands.run("true")
    box.pause("stopped")
    assert [(it["kind"], it["reason"], it["by"]) for it in events(box)] == [
        ("created", "requested", "key admin"),
        ("frozen", "idle", None),
        ("thawed", "accessed", "a token of key admin"),
        ("stopped", "requested", "key admin"),
    ]


def test_stream_resumes_where_it_was_through_a_restart_and_a_reset(server: Server, box: Box) -> None:
    with box.stream("GET", "events/stream") as stream:
        assert next(stream)["kind"] == "created"
        box.pause()
        last = next(stream)
    server.restart()
    box.resume()
    with box.stream("GET", "events/stream", params={"after": last["sequence"]}) as stream:
        assert (last["kind"], next(stream)["kind"]) == ("frozen", "thawed")
        server.cli("reset", box.id)
        assert [next(stream)["kind"] for _ in range(2)] == ["reset", "booted"]
        with ThreadPoolExecutor(1) as threads:
            follower = threads.submit(server.cli, "events", box.id, "-f", "--json", "--after=5")
            box.remove(purge=True)
        assert [event["kind"] for event in stream] == ["purged"]
        assert json.loads(follower.result().stdout)["kind"] == "purged"


def test_every_out_of_memory_kill_is_one_event(server: Server) -> None:
    box, hog = server.create(memory_bytes=64 * MIB), "python -c 'b\"x\" * (200 << 20)'"
    assert box.run(hog).reason == "out_of_memory" and box.events().count("out_of_memory") == 1
    # This one is no command's death, and comes while the server is down.
    command = box.spawn(f"until [ -e /tmp/go ]; do sleep 0.02; done; {hog}; true")
    box.out("(sleep 0.2; touch /tmp/go) >/dev/null 2>&1 &")
    server.restart()
    box.output(command, follow=True)
    box.pause("hibernated")
    box.resume()
    kills = [event["detail"] for event in events(box) if event["kind"] == "out_of_memory"]
    assert len(kills) == 2 and all(detail.startswith("processes killed: 1;") for detail in kills)


def test_status_file_tells_any_client_of_a_loss(hosts: Hosts) -> None:
    def status(box: Box) -> tuple[int, bool, str | None]:
        found = json.loads(box.out(f"cat {STATUS}"))
        assert found["id"] == box.id
        return found["boots"], found["memory_kept"], (found["recovery"] or {}).get("reason")

    box = (host := hosts.first()).create()
    assert status(box) == (1, False, None)
    for depth in ["frozen", "hibernated"]:
        box.pause(depth)
        assert status(box) == (1, True, None)
    assert status(box.fork()[0]) == (1, True, None)
    host.reboot()
    assert status(box) == (2, False, "host_rebooted")
    box.save()
    with host.gateway.hooked(lambda _: 500):
        box.pause()
        seen = events(box)[-1]["sequence"]
        box = hosts.replace(host).adopt(box)
    assert status(box) == (3, False, "host_lost")
    # What was saved of the log is back, and a client that had seen more misses nothing.
    assert box.events()[0] == "created" and events(box, seen)[0]["kind"] == "recovered"


def test_output_and_exit_are_kept_through_a_stop_and_a_reboot(server: Server, box: Box) -> None:
    ended, running = (
        box.spawn("echo out; sleep 0.05; echo err >&2; exit 5"),
        box.spawn("echo so far; sleep 1000"),
    )
    assert server.cli("wait", box.id, ended, check=False).returncode == 5
    until(lambda: box.output(running).stdout)
    box.pause("hibernated")
    assert box.output(ended).code == 5 and box.state()[0] == "hibernated"
    box.pause("stopped")
    server.reboot()
    for _ in ["stopped", "running"]:
        whole, rest, cut = box.output(ended), box.output(ended, offset=5), box.output(running, follow=True)
        assert (whole.stdout, whole.stderr, whole.code) == (b"out\n", b"err\n", 5)
        assert (rest.stdout, rest.stderr) == (b"", b"rr\n")
        assert (cut.stdout, cut.reason) == (b"so far\n", "interrupted")
        box.resume()
    assert server.cli("logs", box.id, ended, "--offset=2").stdout == b"t\n"
    assert server.cli("wait", box.id, running, check=False).returncode == 125


def test_kept_output_is_bounded_and_says_what_is_cut(server: Server, box: Box) -> None:
    commands = [box.spawn("head -c 300000 /dev/zero") for _ in range(50)]
    for command in commands:
        server.cli("wait", box.id, command)
    box.pause("stopped")
    logs = [server.cli("logs", box.id, command) for command in commands]
    assert all(len(it.stdout) + int(it.stderr.split()[1]) == 300_000 for it in logs)
    assert logs[0].stdout == b"" and logs[-1].stdout and sum(len(it.stdout) for it in logs) < 10 * MIB


def test_signal_reaches_a_detached_command(server: Server, box: Box) -> None:
    command = server.cli("exec", box.id, "--detach", "--", "sleep", "1000").stdout.decode().strip()
    server.cli("signal", box.id, command, "sigint")
    assert server.cli("wait", box.id, command, check=False).returncode == 130

"""Snapshots, forks, workers, rollback, reset and diff."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox, SandboxException

from harness import MIB, kernel, until
from harness.interpreter import Python
from harness.server import Box, Refused, Server
from harness.world import NAME


@pytest.mark.parametrize("state", ["running", "frozen", "hibernated", "stopped"])
@pytest.mark.parametrize("memory", [True, False])
def test_copies_of_a_sandbox_in_any_state_outlive_it(server: Server, state: str, memory: bool) -> None:
    box = server.create(env={"A": "inherited"}, memory_bytes=300 * MIB)
    python = Python(box)
    python("answer = 42")
    box.out("echo before >file")
    if state != "running":
        box.pause(state)
    box.snapshot(name="point", memory=memory)
    (fork,) = box.fork(memory=memory)
    assert box.state()[0] == state
    box.out("echo after >file")
    assert state == "stopped" or python("answer") == 42
    box.remove(purge=True)

    for copy in [fork, server.create(template="point")]:
        assert copy.out("echo $(cat file) $A $HIBERNAL_SANDBOX_ID") == f"before inherited {copy.id}"
        assert (copy.info()["memory_bytes"], copy.info()["recovery"]) == (300 * MIB, None)
        if memory and state != "stopped":
            assert python.within(copy)("answer") == 42
        else:
            assert copy.call("GET", "commands?running=true") == []
    server.call("DELETE", "snapshots/point")
    until(lambda: server.subvolumes("snapshots") + server.subvolumes("images") == [])
    copy.pause("stopped")
    assert copy.read("file") == b"before\n"


def test_forks_have_their_own_identity_network_and_randomness(server: Server, sandbox: Sandbox) -> None:
    python = Python(Box(server, sandbox.sandbox_id))
    python("import random; device = os.open('/dev/urandom', 0)")
    forks = [Box(server, fork.sandbox_id) for fork in sandbox.fork(count=8, timeout=300)]
    tokens = {
        server.http.get(f"/sandboxes/{box.id}").json()["envdAccessToken"] for box in [python.box, *forks]
    }
    draws = [
        python.within(fork)("[os.read(device, 16).hex(), os.urandom(16).hex(), random.random()]")
        for fork in forks
    ]
    assert (len(tokens), [len(set(column)) for column in zip(*draws, strict=True)]) == (9, [8, 8, 1])
    assert {fork.out(f"curl -s --local-port 41000 http://{NAME}/hello") for fork in forks} == {
        "hello from outside"
    }
    fresh = {server.create().out("python -c 'import random; print(random.random())'") for _ in range(3)}
    assert len(fresh) == 3


def test_twenty_forks_dump_once(server: Server, box: Box) -> None:
    python = Python(box)
    python("name = 'source'")
    server.restart("--spares=0")
    until(lambda: len(server.subvolumes("disks")) == 1)
    first = server.next_subvolume()
    forks = box.fork(count=20)
    # One for each disk, one image, and the one that the count itself makes.
    assert server.next_subvolume() - first == 20 + 1 + 1
    python.within(forks[0])("name = 'changed'")
    assert [python.within(each)("name") for each in [box, *forks]] == ["source", "changed"] + ["source"] * 19
    server.restart()


def test_watching_a_sandbox_for_idleness_does_not_disturb_its_dumps(server: Server) -> None:
    box = server.create(idle_seconds=0.001)
    box.spawn("sleep 1000")
    for _ in range(40):
        server.call("DELETE", f"snapshots/{box.snapshot()}")
    (guest,) = kernel.processes(server.owner, f"{box.id}/guest")
    assert "CRIU" not in Path(f"/proc/{guest}/maps").read_text()


def test_listener_does_not_notice_a_snapshot_with_memory(box: Box) -> None:
    box.out("mkfifo gate")
    with box.stream("POST", "commands", json={"argv": ["sh", "-c", "echo one; cat gate; exit 3"]}) as lines:
        assert [next(lines)["type"], next(lines)["text"]] == ["started", "one\n"]
        box.snapshot()
        box.out("echo two >gate")
        assert [next(lines)["text"], next(lines)["code"]] == ["two\n", 3]


def test_copy_of_a_busy_sandbox_is_one_instant(box: Box) -> None:
    writer = """import itertools, os, sqlite3
db = sqlite3.connect("db", isolation_level=None)
db.executescript("PRAGMA synchronous = OFF; CREATE TABLE t (n, pad)")
for n in itertools.count():
    db.execute("INSERT INTO t VALUES (?, randomblob(900))", [n])
    open("draft", "w").write(str(n))
    os.rename("draft", "latest")"""
    check = """import sqlite3
db = sqlite3.connect("db")
(newest,) = db.execute("SELECT max(n) FROM t").fetchone()
print(*db.execute("PRAGMA integrity_check").fetchone(), newest - int(open("latest").read()))"""
    box.spawn(f"python -c '{writer}'", timeout_seconds=60)
    until(lambda: box.run("test -e latest").code == 0)
    for _ in range(15):
        (fork,) = box.fork(memory=False)
        assert fork.out(f"python -c '{check}'") in ("ok 0", "ok 1")
        fork.remove(purge=True)


def test_fork_keeps_hard_links_and_has_a_quota_of_its_own(server: Server) -> None:
    box = server.create(disk_bytes=64 * MIB)
    box.out("echo one >a; ln a b; sudo ln /etc/debian_version /etc/linked; cat /dev/zero >big || true")
    (fork,) = box.fork()
    fork.out("echo two >>a; echo extra | sudo tee -a /etc/linked; head -c 40M /dev/zero >more")
    assert fork.out("cat b; tail -n 1 /etc/debian_version") == "one\ntwo\nextra"
    assert (fork.run("cat /dev/zero >>more").code, box.out("cat b")) == (1, "one")


def test_rollback_keeps_the_id_and_tokens_and_can_be_undone(server: Server, sandbox: Sandbox) -> None:
    box = Box(server, sandbox.sandbox_id)
    python = Python(box)
    python("version = 1")
    box.write("file", b"1")
    point, deadline = box.snapshot(), box.info()["deadline"]
    python("version = 2")
    box.write("file", b"2")
    later = box.spawn("sleep 1000")

    undo = box.roll_back(point)
    assert (sandbox.files.read("file"), python("version"), box.info()["deadline"]) == ("1", 1, deadline)
    assert [command["id"] for command in box.call("GET", "commands?running=true")] == [python.command]
    box.roll_back(undo)
    assert (sandbox.files.read("file"), python("version")) == ("2", 2)
    assert box.call("GET", f"commands/{later}")["exit"] is None


def test_rollback_to_a_missing_point_changes_nothing(server: Server, box: Box) -> None:
    python = Python(box)
    python("answer = 42")
    for verb in ["rollback", "reset"]:
        with pytest.raises(Refused, match='not_found: snapshot "nope"'):
            box.call("POST", verb, json={"to": "nope"})
    assert (python("answer"), box.events(), server.call("GET", "snapshots")["snapshots"]) == (
        42,
        ["created"],
        [],
    )


@pytest.mark.long
def test_fifty_rollbacks_with_a_crash_at_each_step_always_leave_the_old_state_or_the_new(
    server: Server, box: Box
) -> None:
    points = [
        "copy.reserved",
        "copy.made",
        "snapshot.recorded",
        "rewind.recorded",
        "stop.halted",
        "restore.wired",
        "restore.done",
    ]
    python = Python(box)
    python("version = 'new'")
    box.write("file", b"new")
    target = box.snapshot()
    with server.running_with("--spares=0"):
        for round in range(50):
            python("version = 'old'")
            box.write("file", b"old")
            point = points[round // 3 % len(points)] if round % 3 == 0 else ""
            if point:
                server.restart("--spares=0", crash_at=point)
            with suppress(httpx.TransportError):
                box.roll_back(target)
            if point:
                assert server.process.wait(60) == -signal.SIGKILL
                server.start("--spares=0")
            expected = "old" if point in points[:3] else "new"
            assert (box.read("file").decode(), python("version")) == (expected, expected), point
        server.purge_all()
        until(lambda: not any(map(server.subvolumes, ["disks", "snapshots", "images"])))


@pytest.mark.parametrize("point", ["template", "prepared"])
def test_reset_leaves_nothing_of_the_last_job(server: Server, sandbox: Sandbox, point: str) -> None:
    box = Box(server, sandbox.sandbox_id)
    box.write("tools", b"installed")
    box.call("PUT", "services/daemon", json={"argv": ["sleep", "2000"]})
    box.snapshot(name="prepared")
    box.out("echo secret | tee /tmp/job /dev/shm/job")
    box.roll_back(box.snapshot(memory=False))
    job, worker = box.spawn("echo secret; sleep 1000"), server.create(worker={"parent": box.id})
    url = sandbox.download_url("/etc/hostname")

    server.cli("reset", box.id, point)
    assert box.events() == ["reset", "restored" if point == "prepared" else "booted"]
    assert "secret" not in str(box.call("GET", "commands")) and worker.state() == ("purged", "parent_ended")
    assert not [snapshot for snapshot in server.call("GET", "snapshots")["snapshots"] if snapshot["undo"]]
    with pytest.raises(Refused, match="not_found"):
        box.output(job)
    with pytest.raises(Exception, match="token"):
        sandbox.commands.run("true")
    assert httpx.get(url).status_code == 401
    left = (
        Sandbox.connect(box.id)
        .commands.run("cat tools /tmp/job /dev/shm/job; pgrep -a sleep | cut -d' ' -f3")
        .stdout
    )
    assert left == ("installed2000\n" if point == "prepared" else "")


def test_diff_lists_what_really_changed(server: Server, box: Box) -> None:
    def diff(*points: str) -> list[str]:
        return [
            " ".join(line.split())
            for line in server.cli("diff", box.id, *points).stdout.decode().splitlines()
        ]

    assert diff() == []
    box.out(
        "cd /workspace; mkdir -p old/deep; touch old/deep/file; echo aaa | tee same edited mode; ln -s a link"
    )
    box.snapshot(name="first", memory=False)
    script = """cd /workspace; rm -r old; echo aaa >same; echo bbb >new; touch -r edited new; cat new >edited
        touch -r new edited; rm new; chmod 600 mode; ln -sf / link; mkdir -p made/deep; touch /etc/passwd
        rm /etc/issue; mv /etc/ld.so.conf.d /etc/moved; rm -r /etc/skel; mkdir /etc/skel"""
    box.out(script, user="root")
    moved = [f"added /etc/moved/{name}" for name in box.out("ls /etc/moved").split()]
    expected = ["deleted /etc/issue", "deleted /etc/ld.so.conf.d", "added /etc/moved", *moved]
    expected += [f"deleted /etc/skel/{name}" for name in [".bash_logout", ".bashrc", ".profile"]]
    expected += ["modified /workspace/edited", "modified /workspace/link", "added /workspace/made"]
    expected += ["added /workspace/made/deep", "modified /workspace/mode", "deleted /workspace/old"]
    assert diff("first") == expected
    box.pause("hibernated")
    box.snapshot(name="second")
    assert (diff("first", "second"), diff("second", "now"), box.state()[0]) == (expected, [], "hibernated")
    assert "added /workspace/old/deep/file" in diff("second", "first") and "added /workspace/same" in diff()


def test_workers_get_no_secrets_unless_asked_and_go_with_their_parent(server: Server) -> None:
    parent = server.create(name="lead", env={"SECRET": "swordfish"})
    parent.write("task", b"work")
    parent.spawn("sleep 1000")

    def hire(*arguments: str) -> Box:
        return Box(server, server.cli(*arguments, "--parent=lead").stdout.decode().strip())

    clean, forked, trusted = hire("create"), hire("fork", "lead"), hire("fork", "lead", "--inherit-secrets")
    look = "echo $(cat task 2>/dev/null) $SECRET $(pgrep -c sleep)"
    assert [box.out(look) for box in [clean, forked, trusted]] == ["0", "work 0", "work swordfish 1"]
    with pytest.raises(Refused, match="memory may hold secrets"):
        parent.fork(memory=True, worker={"parent": "lead"})
    forked.out("echo done >result")
    server.cli("cp", f"{forked.id}:result", "lead:")
    assert parent.read("result") == b"done\n" and forked.info()["expires_at"]

    grandchild = server.create(worker={"parent": clean.id})
    trusted.pause("hibernated")
    parent.remove()
    assert {box.state() for box in [clean, forked, trusted, grandchild]} == {("purged", "parent_ended")}


def test_reset_ends_workers_that_were_still_being_forked(server: Server, box: Box) -> None:
    with ThreadPoolExecutor(1) as thread:
        forking = thread.submit(box.call, "POST", "fork", json={"count": 30, "worker": {"parent": box.id}})
        until(lambda: len(server.list()) > 1)
        box.call("POST", "reset")
        forking.result()
    assert [found["id"] for found in server.list()] == [box.id]


def test_diff_copes_with_a_path_too_long_to_open(box: Box) -> None:
    box.out("""python -c 'import os
for _ in range(30):
    os.mkdir("d" * 200)
    os.chdir("d" * 200)'""")
    assert {change["kind"] for change in box.call("GET", "diff")["changes"]} == {"added"}


def test_worker_goes_even_if_the_server_dies_as_its_parent_goes(server: Server, box: Box) -> None:
    worker = server.create(worker={"parent": box.id})
    server.restart(crash_at="remove.recorded")
    with suppress(httpx.TransportError):
        box.remove()
    server.restart()
    assert worker.state() == ("purged", "parent_ended") and worker.id not in kernel.sandboxes(server.owner)


def test_snapshots_are_named_listed_and_expire(server: Server, box: Box) -> None:
    kept = server.cli("snapshot", box.id, "--name=kept", "--no-memory").stdout.decode().strip()
    for name, problem in [("kept", "already_exists"), ("base", "already_exists"), ("now", "invalid")]:
        with pytest.raises(Refused, match=problem):
            box.snapshot(name=name)
    box.snapshot(expires_after_seconds=1)
    until(
        lambda: (
            [line.split()[0] for line in server.cli("snapshot", "ls", box.id).stdout.decode().splitlines()]
            == ["ID", kept]
        )
    )
    server.cli("snapshot", "rm", "kept")
    until(lambda: server.subvolumes("snapshots") + server.subvolumes("images") == [])


def test_e2b_snapshot_is_a_template_and_a_reused_name_moves_on(sandbox: Sandbox) -> None:
    for version in ["1", "2"]:
        sandbox.files.write("version", version)
        snapshot = sandbox.create_snapshot(name="setup")
    assert [found.snapshot_id for found in sandbox.list_snapshots().next_items()] == [snapshot.snapshot_id]
    assert (
        Sandbox.create(snapshot.snapshot_id).files.read("version")
        == Sandbox.create("setup").files.read("version")
        == "2"
    )
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]
    sandbox.pause()
    with pytest.raises(SandboxException, match="resume it first"):
        sandbox.fork()


@pytest.mark.parametrize(
    ("command", "step"), [("rm --purge", "remove.recorded"), ("reset", "rewind.recorded")]
)
def test_crash_leaves_no_undo_snapshot_of_what_was_destroyed(
    server: Server, box: Box, command: str, step: str
) -> None:
    box.roll_back("template")
    server.restart(crash_at=step)
    server.cli(*command.split(), box.id, check=False)
    server.process.wait(60)
    server.start()
    assert server.call("GET", "snapshots")["snapshots"] == []

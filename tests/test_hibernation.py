import fcntl
import signal
import socket
import struct
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from e2b import Sandbox

from harness import GIB, MIB, kernel, sh, until
from harness.interpreter import Python
from harness.server import Box, Refused, Server
from harness.world import NAME, PUBLIC, World

# A process can have only one tracer, and CRIU needs to be that.
UNDUMPABLE = "import ctypes; child = os.fork() or (ctypes.CDLL(None).ptrace(0, 0, 0, 0), time.sleep(999))"
NS_GET_OWNER_UID = 0xB704


@pytest.mark.parametrize("outage", ["none", "restart", "reboot"])
def test_processes_come_back_whole(server: Server, box: Box, outage: str) -> None:
    python = Python(box)
    python(
        "heap = os.urandom(20 << 20); digest = hash(heap[1:]); listener = socket.create_server(('', 9000))"
    )
    python("near = socket.create_connection(('127.0.0.1', 9000))")
    python("far = listener.accept()[0]; near.send(b'unread')")
    python("gone = open('gone', 'w+'); gone.write('deleted'); gone.flush(); os.unlink('gone')")
    shell = box.spawn("exec bash --norc", terminal={"cols": 80, "rows": 24})
    box.call("POST", f"commands/{shell}/input", content=b"kept=terminal\n")
    box.out("echo shared >/dev/shm/file")
    pid, boot = python("os.getpid()"), box.boot_id()

    box.pause("hibernated")
    assert box.id not in kernel.sandboxes(server.owner) and box.info()["memory_image_bytes"] > 20 * MIB
    assert [command["exit"] for command in box.call("GET", "commands?running=true")] == [None, None]
    {"none": lambda: None, "restart": server.restart, "reboot": server.reboot}[outage]()
    assert box.state() == ("hibernated", "requested")

    assert python("[os.getpid(), hash(heap[1:]) == digest, far.recv(9).decode()]") == [pid, True, "unread"]
    assert python("[far.send(b'back'), near.recv(9).decode(), os.pread(gone.fileno(), 9, 0).decode()]") == [
        4,
        "back",
        "deleted",
    ]
    box.out("bash -c ': </dev/tcp/127.0.0.1/9000'")
    box.call("POST", f"commands/{shell}/input", content=b"echo $kept-lives; exit\n")
    assert b"terminal-lives" in box.output(shell, follow=True).stdout
    assert box.out(f"cat /dev/shm/file; curl -s http://{NAME}/hello") == "shared\nhello from outside"
    assert (box.boot_id(), box.events()[-2:], box.info()["recovery"]) == (
        boot,
        ["hibernated", "restored"],
        None,
    )
    until(lambda: server.subvolumes("images") == [])


def test_files_and_heap_match_a_model_through_twenty_hibernations(box: Box) -> None:
    python = Python(box)
    python("rounds = []; log = open('log', 'w', buffering=1)")
    for round in range(20):
        python(f"rounds.append({round}); print({round}, file=log)")
        box.out(f"echo {round} >new{round}; echo {round} >>edited; rm -f new{round - 2}")
        box.pause("hibernated")
        so_far = [str(number) for number in range(round + 1)]
        assert python("list(map(str, rounds))") == so_far
        assert box.out("cat log edited").split() == so_far * 2
        assert set(box.out("cat new*").split()) == set(so_far[-2:])


def test_wall_time_is_right_on_waking_and_monotonic_time_never_goes_back(box: Box) -> None:
    python = Python(box)
    clocks = "[time.monotonic(), time.clock_gettime(time.CLOCK_BOOTTIME)]"
    for seconds in [10, 0]:
        before = python(clocks)
        box.pause("hibernated")
        time.sleep(seconds)
        earliest = time.time()
        assert earliest <= float(box.out("date +%s.%N")) <= time.time()
        assert all(now >= then for now, then in zip(python(clocks), before, strict=True))


def test_restored_sandbox_is_as_confined_as_a_new_one(server: Server) -> None:
    def owner(box: Box) -> int:
        (guest,) = until(lambda: kernel.processes(server.owner, f"{box.id}/guest"))
        with open(f"/proc/{guest}/ns/user") as namespace:
            return struct.unpack("I", fcntl.ioctl(namespace, NS_GET_OWNER_UID, bytes(4)))[0]

    box = server.create(cpus=1, memory_bytes=128 * MIB, disk_bytes=64 * MIB)
    facts = """cd /proc; grep -E 'Cap|Seccomp|NoNewPrivs' self/status; nproc; hostname
        df --output=size /dev/shm; cat self/uid_map self/cgroup sys/net/ipv4/ping_group_range
        ip -6 -o address | wc -l; cat sys/user/max_{user_namespaces,inotify_instances}
        cut -d' ' -f5,6 self/mountinfo | sort"""
    look = {"argv": ["bash", "-c", facts], "user": "root"}
    before, first_owner = box.collect("POST", "commands", json=look), owner(box)
    box.pause("hibernated")
    assert box.collect("POST", "commands", json=look) == before
    assert owner(box) == first_owner != 0
    box.pause("hibernated")
    assert box.run("python -c 'b\"x\" * (200 << 20)'").reason == "out_of_memory"
    assert box.run("head -c 100M /dev/zero >big").code == 1
    box.pause("hibernated")
    assert box.out("rm big; echo awake") == "awake"


def test_connection_to_the_outside_is_reset_and_does_not_hang(box: Box, world: World) -> None:
    python = Python(box)
    with world.inside(lambda: socket.create_server((PUBLIC, 7000))):
        python(f"remote = socket.create_connection(('{PUBLIC}', 7000), timeout=20)")
        box.pause("hibernated")
        assert python("[remote.send(b'x'), remote.recv(1)]") in ("ConnectionResetError", "BrokenPipeError")


def test_file_watches_survive(box: Box) -> None:
    sandbox = Sandbox.connect(box.id)
    watches = [sandbox.files.watch_dir(path) for path in ["/workspace", "/etc/apt"]]
    box.pause("hibernated")
    box.out("touch /workspace/new /etc/apt/new", user="root")
    assert [until(watch.get_new_events)[0].name for watch in watches] == ["new", "new"]


def test_stalled_client_from_before_silences_nobody(box: Box) -> None:
    with box.stream("POST", "commands", json={"argv": ["yes"]}) as stalled:
        command = next(stalled)["id"]
        box.pause("hibernated")
        received = 0
        with box.stream("GET", f"commands/{command}/output?follow=true") as lines:
            while received < 5 * MIB:
                received += len(next(lines).get("text", ""))


def test_pause_only_freezes_and_the_dump_follows_by_itself(server: Server) -> None:
    with server.running_with("--hibernate-after=2s"):
        sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
        box = Box(server, sandbox.sandbox_id)
        waiting = sandbox.commands.run("read line; echo $line", background=True, stdin=True)
        sandbox.pause()
        assert box.state() == ("frozen", "requested")
        until(lambda: box.state() == ("hibernated", "frozen_long"))
        assert not sandbox.is_running() and not sandbox.pause()
        handle = sandbox.commands.connect(waiting.pid)
        handle.send_stdin("woken\n")
        assert (handle.wait().stdout, box.state()) == ("woken\n", ("running", "accessed"))


def test_under_memory_pressure_the_longest_asleep_goes_first(server: Server) -> None:
    boxes, running = [server.create() for _ in range(3)], server.create()
    for index in [1, 2, 0]:
        boxes[index].pause()
    with server.running_with("--memory-reserve=1PiB"):
        until(lambda: all(box.state() == ("hibernated", "memory_pressure") for box in boxes))
        times = [box.call("GET", "events")[-1]["at"] for box in boxes]
        assert sorted(times) == [times[1], times[2], times[0]] and running.state()[0] == "running"


def is_dumping(server: Server) -> bool:
    return any(list(image.glob("pages-*.img")) for image in server.subvolumes("images"))


def test_wake_during_a_dump_cancels_it_and_loses_nothing(server: Server) -> None:
    with server.running_with("--hibernate-after=0s"):
        box = server.create()
        python = Python(box)
        python("heap = b'0123456789abcdef' * (40 << 20)")
        for _ in range(2):
            box.pause()
            until(lambda: is_dumping(server))
            assert python("heap.count(b'0123456789abcdef')") == 40 << 20
            until(lambda: server.subvolumes("images") == [])
        assert "thawed" in box.events() and "dump_failed" not in box.events()


def test_server_killed_during_a_dump_leaves_the_sandbox_frozen_and_whole(server: Server, box: Box) -> None:
    def hibernate() -> None:
        with suppress(httpx.TransportError):
            box.pause("hibernated")

    python = Python(box)
    python("heap = b'x' * (600 << 20)")
    (pausing := threading.Thread(target=hibernate)).start()
    until(lambda: is_dumping(server))
    server.restart()
    pausing.join()
    assert python("heap.count(b'x')") == 600 << 20
    until(lambda: server.subvolumes("images") == [])


@pytest.mark.parametrize(
    ("point", "state"),
    [
        ("hibernate.dumped", "frozen"),
        ("hibernate.recorded", "hibernated"),
        ("restore.wired", "hibernated"),
        ("restore.done", "running"),
    ],
)
def test_crash_at_any_step_keeps_the_memory(server: Server, box: Box, point: str, state: str) -> None:
    python = Python(box)
    python("answer = 42")
    server.restart(crash_at=point)
    with suppress(httpx.TransportError):
        box.pause("hibernated")
        box.resume()
    assert server.process.wait(60) == -signal.SIGKILL
    server.start()
    assert (box.state()[0], python("answer"), box.info()["recovery"]) == (state, 42, None)
    until(lambda: server.subvolumes("images") == [])


def test_image_is_not_trusted_once_its_processes_may_have_run(server: Server, box: Box) -> None:
    box.pause("hibernated")
    server.restart(crash_at="restore.done")
    with suppress(httpx.TransportError):
        box.resume()
    server.process.wait(60)
    kernel.end_processes(server.owner)
    server.start()
    box.resume()
    assert "just as the sandbox was waking" in box.info()["recovery"]["detail"]


def test_orphans_and_daemons_come_back_and_a_signal_still_reaches_a_commands_children(box: Box) -> None:
    box.out("nohup sleep 901 >/dev/null 2>&1 & setsid sh -c 'sleep 902 &'")
    command = box.spawn("(sleep 903 &); sleep 904; true")
    until(lambda: box.out("pgrep -c sleep") == "4")
    for _ in range(2):
        box.pause("hibernated")
        assert (box.out("pgrep -c sleep"), box.info()["recovery"]) == ("4", None)
    box.call("POST", f"commands/{command}/signal", json={"signal": 15})
    assert box.output(command, follow=True).code == 143
    until(lambda: box.out("pgrep -a sleep | cut -d' ' -f3").split() == ["901", "902"])


def test_workload_that_spawns_without_rest_can_be_hibernated_at_any_instant(box: Box) -> None:
    command = box.spawn("while :; do /bin/true; done", timeout_seconds=60)
    for _ in range(25):
        box.pause("hibernated")
        box.resume()
    assert (box.info()["recovery"], box.call("GET", f"commands/{command}")["exit"]) == (None, None)


def test_program_that_was_upgraded_while_running_comes_back(box: Box) -> None:
    command = box.spawn("exec tail -f /dev/null")
    until(lambda: box.run("pgrep tail").code == 0)
    box.out("cp /usr/bin/true /usr/bin/new; mv /usr/bin/new /usr/bin/tail", user="root")
    box.pause("hibernated")
    box.resume()
    assert (box.info()["recovery"], box.call("GET", f"commands/{command}")["exit"]) == (None, None)


@pytest.mark.parametrize(
    ("setup", "phrase"),
    [
        ("held = open('a', 'w'); os.link('a', 'b'); os.unlink('a')", "another name"),
        (
            "import ctypes; ctypes.CDLL(None).prctl(36, 1); os.system('setsid sh -c \"sleep 999 &\"')",
            "orphan",
        ),
    ],
    ids=["linked", "subreaper"],
)
def test_what_criu_would_dump_but_not_restore_stays_frozen(box: Box, setup: str, phrase: str) -> None:
    python = Python(box)
    python(setup)
    with pytest.raises(Refused, match=f"cannot_dump.*{phrase}"):
        box.pause("hibernated")
    assert python("1 + 1") == 2


def test_workload_that_cannot_be_dumped_stays_frozen_and_says_why(server: Server, box: Box) -> None:
    python = Python(box)
    python(UNDUMPABLE)
    until(lambda: box.run("grep -q 'TracerPid:.[1-9]' /proc/[0-9]*/status").code == 0)
    with pytest.raises(Refused, match="cannot_dump: the sandbox stays frozen.*traced"):
        box.pause("hibernated")
    assert box.state()[0] == "frozen" and "traced" in box.info()["dump_failure"]
    with pytest.raises(Refused, match="cannot_dump: ask for the files alone"):
        box.snapshot()
    assert python("[os.kill(child, 9), os.waitpid(child, 0)[1]]") == [None, 9]
    box.pause("hibernated")
    assert box.info()["dump_failure"] is None


@pytest.mark.parametrize("fault", ["missing", "broken"])
def test_without_a_working_criu_sandboxes_stay_frozen(
    another_server: Callable[..., Server], tmp_path: Path, fault: str
) -> None:
    if fault == "broken":
        (tmp_path / "criu").write_text('#!/bin/sh\n[ "$1" = --version ] && echo Version: 4.1.1\n')
        (tmp_path / "criu").chmod(0o755)
    server = another_server(f"--criu={tmp_path}/criu", "--hibernate-after=0s")
    assert server.call("GET", "status")["can_hibernate"] is False
    box = server.create()
    box.pause()
    phrase = {"missing": "install CRIU", "broken": "CRIU 4.1.1 does not work"}[fault]
    assert phrase in until(lambda: box.info()["dump_failure"])
    assert box.out("echo awake") == "awake" and box.events()[-1] == "thawed"


@pytest.mark.parametrize("damage", ["overwritten", "cut", "missing", "unreadable by CRIU"])
def test_damaged_image_boots_the_intact_disk_and_reports_the_loss(
    server: Server, box: Box, damage: str
) -> None:
    box.write("file", b"kept")
    command, boot = box.spawn("sleep 1000"), box.boot_id()
    box.pause("hibernated")
    (image,) = server.subvolumes("images")
    harm = {
        "overwritten": "echo junk | dd of=pages-1.img conv=notrunc status=none",
        "cut": "truncate -s 100 pages-1.img",
        "missing": "rm pstree.img",
        "unreadable by CRIU": 'at=$(stat -c %y mm-1.img); shred -xn1 mm-1.img; touch -d "$at" mm-1.img',
    }
    sh(f"btrfs property set {image} ro false; cd {image}; {harm[damage]}")
    assert box.read("file") == b"kept" and box.boot_id() != boot
    recovery = box.info()["recovery"]
    assert (
        recovery["reason"] == "restore_failed"
        and ("CRIU" if "CRIU" in damage else "damaged") in recovery["detail"]
    )
    assert box.events()[-2:] == ["hibernated", "booted"]
    assert box.call("GET", f"commands/{command}")["exit"]["reason"] == "interrupted"


def test_pool_that_fills_during_a_dump_costs_neither_files_nor_memory(
    another_server: Callable[..., Server],
) -> None:
    server = another_server("--pool-max=600MiB")
    box = server.create(memory_bytes=GIB)
    box.spawn("echo kept >/file; dd if=/dev/zero bs=450M count=1 | (head -c 1 >/ready; sleep 1000)")
    until(lambda: box.run("test -s /ready").code == 0)
    with pytest.raises(Refused, match="disk_full: the sandbox stays frozen"):
        box.pause("hibernated")
    assert box.out("cat /file; pidof dd | wc -w") == "kept\n1"
    box.pause("stopped")
    assert box.out("cat /file") == "kept"


def test_hibernated_sandbox_cannot_be_shrunk_below_its_memory(box: Box) -> None:
    python = Python(box)
    python("heap = b'x' * (150 << 20)")
    box.pause("hibernated")
    with pytest.raises(Refused, match="invalid: the processes need"):
        box.call("POST", "resize", json={"memory_bytes": 64 * MIB})
    box.call("POST", "resize", json={"memory_bytes": 200 * MIB, "cpus": 1})
    assert python("[len(heap), len(os.sched_getaffinity(0))]") == [150 << 20, 1]


def test_worker_that_was_frozen_as_it_started_does_not_fail_the_dump(server: Server, box: Box) -> None:
    work = [path for path in kernel.cgroups(server.owner) if path.match(f"{box.id}/work")]
    for name, frozen in [("freezer.state", "FROZEN"), ("cgroup.freeze", "1")]:
        for switch in (path / name for path in work if (path / name).exists()):
            switch.write_text(frozen)
    with ThreadPoolExecutor() as threads:
        threads.submit(box.write, "file", b"text")
        until(lambda: all((path / "cgroup.procs").read_text() for path in work))
        box.pause("hibernated")
    assert box.out("echo well") == "well" and box.info()["boots"] == 1

"""The server dies; sandboxes do not."""

import fcntl
import os
import signal
import socket
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest

from harness import BINARY, kernel, until
from harness.server import Box, Server
from harness.world import NAME, PUBLIC


def test_commands_run_on_through_a_killed_server_and_are_recorded(server: Server, box: Box) -> None:
    box.out("mkfifo gate")
    waiting = box.spawn("echo before; cat gate; echo after; exit 3")
    meanwhile = box.spawn(f"sleep 1; curl -s http://{PUBLIC}/hello; exit 4")
    running = len(kernel.processes(server.owner, box.id))
    boot = box.boot_id()
    server.kill()
    until(lambda: len(kernel.processes(server.owner, box.id)) < min(running, 5))
    server.start()

    assert box.boot_id() == boot
    assert box.output(meanwhile, follow=True).stdout == b"hello from outside"
    assert box.call("GET", f"commands/{meanwhile}")["exit"]["code"] == 4
    box.out("echo through >gate")
    result = box.output(waiting, follow=True)
    assert (result.stdout, result.code) == (b"before\nthrough\nafter\n", 3)
    assert box.out(f"curl -s http://{NAME}/hello") == "hello from outside"
    assert box.events() == ["created"]


def test_after_a_reboot_sandboxes_are_stopped_and_say_why(server: Server) -> None:
    running, frozen, stopped = boxes = [server.create() for _ in range(3)]
    for box in boxes:
        box.write("file", box.id)
    command = running.spawn("sleep 1000")
    running.call("GET", "commands")
    frozen.pause()
    stopped.pause("stopped")
    server.reboot()

    assert running.state() == frozen.state() == ("stopped", "host_rebooted")
    assert (stopped.state(), stopped.info()["recovery"]) == (("stopped", "requested"), None)
    assert running.call("GET", f"commands/{command}")["exit"]["reason"] == "interrupted"
    assert [box.read("file").decode() for box in boxes] == [box.id for box in boxes]
    assert frozen.info()["recovery"]["reason"] == "host_rebooted"
    assert frozen.events()[-1] == "booted"


@pytest.mark.parametrize("frozen", [False, True])
def test_death_of_the_guest_is_reported_and_costs_no_file(server: Server, box: Box, frozen: bool) -> None:
    box.write("file", b"kept")
    box.spawn("sleep 1000")
    if frozen:
        box.pause()
    (guest,) = kernel.processes(server.owner, f"{box.id}/guest")
    os.kill(guest, signal.SIGKILL)
    until(lambda: frozen or box.state() == ("stopped", "guest_died"))
    until(lambda: "VmSize" not in status_of(guest))
    assert box.read("file") == b"kept"
    assert box.info()["recovery"]["reason"] == "guest_died"


def status_of(pid: int) -> str:
    with suppress(OSError), open(f"/proc/{pid}/status") as status:
        return status.read()
    return ""


def create(box: Box) -> None:
    box.server.create()


def stop(box: Box) -> None:
    box.pause("stopped")


def purge(box: Box) -> None:
    box.remove(purge=True)


def thaw(box: Box) -> None:
    box.pause()
    box.resume()


def boot(box: Box) -> None:
    stop(box)
    box.resume()


@pytest.mark.parametrize(
    ("point", "action", "state", "others"),
    [
        ("copy.reserved", create, "running", 0),
        ("copy.made", create, "running", 0),
        ("boot.launched", create, "running", 0),
        ("boot.ready", create, "running", 0),
        ("create.recorded", create, "running", 1),
        ("pause.recorded", Box.pause, "frozen", 0),
        ("pause.recorded", stop, "stopped", 0),
        ("stop.halted", stop, "stopped", 0),
        ("resume.recorded", thaw, "running", 0),
        ("boot.launched", boot, "stopped", 0),
        ("boot.ready", boot, "stopped", 0),
        ("remove.recorded", Box.remove, "removed", 0),
        ("stop.halted", Box.remove, "removed", 0),
        ("remove.recorded", purge, "purged", 0),
        ("stop.halted", purge, "purged", 0),
        ("purge.disk_deleted", purge, "purged", 0),
    ],
)
def test_crash_at_any_step_leaves_the_old_state_or_the_new_and_leaks_nothing(
    server: Server, point: str, action: Callable[[Box], None], state: str, others: int
) -> None:
    def disks() -> int:
        return len(server.subvolumes("disks"))

    with server.running_with("--spares=0"):
        until(lambda: disks() == 0)
        box = server.create()
        box.write("file", b"kept")
        server.stop()
        server.start("--spares=0", crash_at=point)
        with suppress(httpx.TransportError):
            action(box)
        assert server.process.wait(60) == -signal.SIGKILL
        server.start("--spares=0")

        assert box.state()[0] == state
        assert len([found for found in server.list() if found["id"] != box.id]) == others
        assert kernel.sandboxes(server.owner) == {
            found["id"] for found in server.list(state="running,frozen")
        }
        if state == "removed":
            box.call("POST", "undelete")
        if state != "purged":
            assert box.read("file") == b"kept"
        server.purge_all()
        until(lambda: (disks(), kernel.router_links(server.directory)) == (0, 0))
        assert kernel.sandboxes(server.owner) == set()


def test_missing_pool_is_never_replaced_by_an_empty_one(another_server: Callable[..., Server]) -> None:
    server = another_server()
    box = server.create()
    box.write("/file", b"kept")
    box.pause("stopped")
    server.stop()
    away = (server.directory / "pool.img").rename(server.directory / "away")
    with pytest.raises(RuntimeError, match="pool was last on loop file.*is missing"):
        server.start()
    away.rename(server.directory / "pool.img")
    server.start()
    assert box.read("/file") == b"kept"


def test_signals_that_the_server_ignores_still_work_in_a_sandbox(server: Server) -> None:
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    server.restart()
    signal.signal(signal.SIGHUP, before)
    assert server.create().out("grep SigIgn /proc/self/status") == "SigIgn:\t0000000000000000"


def test_second_server_on_one_data_directory_is_refused(server: Server, box: Box) -> None:
    command = [BINARY, "serve", "--data-dir", server.directory, "--listen", "127.0.0.1:0"]
    second = subprocess.run(command, capture_output=True, text=True)
    assert second.returncode == 1 and "another server is using it" in second.stderr
    assert box.out("echo fine") == "fine"


def test_server_waits_for_the_port_and_the_lock_that_a_dying_child_still_holds(
    server: Server, box: Box
) -> None:
    def has_logged(text: bytes) -> bool:
        return text in server.log.read_bytes()[logged:]

    def hold_port() -> socket.socket | None:
        with suppress(OSError):
            return socket.create_server(("127.0.0.1", server.port))
        return None

    server.kill()
    logged = server.log.stat().st_size
    with ThreadPoolExecutor() as pool, (server.directory / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with until(hold_port):
            started = pool.submit(server.start)
            until(lambda: has_logged(b"waiting for the port"))
        until(lambda: has_logged(b"waiting for the data directory"))
    started.result()
    assert box.out("echo fine") == "fine"


def test_two_servers_share_a_machine(box: Box, another_server: Callable[..., Server]) -> None:
    other = another_server()
    assert other.create().out(f"wget -qO- http://{PUBLIC}/hello") == "hello from outside"
    other.reboot()
    assert box.out(f"curl -s http://{NAME}/hello") == "hello from outside"
    assert box.events() == ["created"]


def test_stop_for_a_shutdown_hibernates_and_the_next_start_wakes_those_that_ran(
    another_server: Callable[..., Server],
) -> None:
    server = another_server()
    running, frozen = server.create(wake_on_access=False), server.create()
    for box in [running, frozen]:
        box.out("echo memory >/dev/shm/token")
    frozen.pause()
    server.process.send_signal(signal.SIGUSR1)
    assert server.process.wait(120) == 0 and kernel.cgroups(server.owner) == []
    server.start()
    until(lambda: [it["id"] for it in server.list(state="running")] == [running.id])
    assert frozen.state() == ("hibernated", "drain")
    assert [box.out("cat /dev/shm/token") for box in [running, frozen]] == ["memory"] * 2

"""A sandbox that misbehaves hurts only itself."""

import pytest
from e2b import CommandExitException, Sandbox

from harness import MIB, kernel, until
from harness.server import Box, Refused, Server

HOG = "python -c 'heap = [b\"x\" * (1 << 20) for _ in range(2000)]'"
# Bounded, in case the limit does not hold.
FORK_BOMB = """exec python -c 'import os, time
for _ in range(10):
    try:
        os.fork()
    except OSError:
        pass
time.sleep(300)'"""


def test_running_out_of_memory_fails_one_command_and_says_why(server: Server) -> None:
    box = server.create(cpus=1, memory_bytes=128 * MIB)
    bystander, boot = box.spawn("sleep 300"), box.boot_id()
    result = box.run(HOG)
    assert (result.code, result.reason) == (137, "out_of_memory")
    with pytest.raises(CommandExitException) as failed:
        Sandbox.connect(box.id).commands.run(HOG)
    assert "out of memory" in failed.value.error
    assert box.run("kill -9 $$").reason == "signaled"
    assert (box.out("nproc"), box.boot_id(), box.output(bystander).code) == ("1", boot, None)


def test_runtimes_see_the_sandboxs_memory_limit(server: Server) -> None:
    box = server.create(memory_bytes=256 * MIB)
    # The template's Node knows only cgroup v1. On v2, runtimes read the top directory or their own.
    limits = box.out("""cd /sys/fs/cgroup; [ -e memory.max ] || exec node -p 'process.constrainedMemory()'
        cat memory.max .$(cut -d : -f 3 /proc/self/cgroup)/memory.max""").split()
    assert limits and all(256 * MIB <= int(limit) <= 320 * MIB for limit in limits)


def test_fork_bomb_stops_at_the_limit_and_can_be_killed(server: Server) -> None:
    with server.running_with("--pids=100"):
        box, neighbour = server.create(), server.create()
        bomb = box.spawn(FORK_BOMB)
        until(lambda: len(kernel.processes(server.owner, f"{box.id}/work")) == 100)
        assert neighbour.out("echo fine") == "fine"
        with pytest.raises(Refused, match="limit_reached"):
            box.out("true")
        box.pause()
        box.call("POST", f"commands/{bomb}/signal", json={"signal": 9})
        until(lambda: kernel.processes(server.owner, f"{box.id}/work") == set())
        assert box.out("echo recovered") == "recovered"
        assert box.info()["boots"] == 1


def test_full_disk_still_sleeps_wakes_downloads_and_cleans_up(server: Server) -> None:
    box, neighbour = server.create(disk_bytes=64 * MIB), server.create()
    box.write("precious", b"kept")
    fill = """head -c 200M /dev/urandom >/tmp/big; sync /tmp/big
        for i in $(seq 9999); do seq 999 >/tmp/$i || exit; done"""
    assert b"quota" in box.run(fill).stderr.lower()
    assert 48 * MIB < int(box.out("stat -c %s /tmp/big")) <= 64 * MIB
    with pytest.raises(Refused, match="disk_full"):
        box.write("precious", b"x" * 20 * MIB)
    neighbour.out("head -c 100M /dev/zero >big")
    for depth in ["frozen", "stopped"]:
        box.pause(depth)
        assert box.read("precious") == b"kept"
    box.out("rm /tmp/big")
    until(lambda: box.run("head -c 30M /dev/urandom >again").code == 0)


def test_no_directory_escapes_both_the_quota_and_the_memory_limit(server: Server) -> None:
    box = server.create(disk_bytes=32 * MIB, memory_bytes=128 * MIB)
    for directory in ["/run", "/var/tmp", "/dev", "/dev/shm"]:
        script = f"head -c 100M /dev/zero >{directory}/big; code=$?; rm -f {directory}/big; exit $code"
        assert box.run(script, user="root").code == 1, directory


def test_one_sandbox_cannot_use_up_anothers_inotify_instances(server: Server) -> None:
    script = """python -c 'import ctypes, itertools, sys, time
made = itertools.takewhile(lambda fd: fd >= 0, (ctypes.CDLL(None).inotify_init() for _ in range(900)))
print(len(list(made)), flush=True); time.sleep(300)'"""
    for box in [server.create(), server.create()]:
        command = box.spawn(script)
        assert until(lambda: box.output(command).stdout) == b"128\n"  # noqa: B023


def test_number_of_open_commands_has_a_stated_limit(box: Box) -> None:
    for _ in range(256):
        box.spawn("exec sleep 300")
    with pytest.raises(Refused, match="limit_reached.*256"):
        box.out("true")
    assert box.read("/etc/hostname") == b"sandbox\n"


def test_metrics_show_what_a_sandbox_uses(sandbox: Sandbox) -> None:
    sandbox.commands.run("head -c 50M /dev/zero >/dev/shm/held; head -c 20M /dev/urandom >stored")
    sandbox.commands.run("while :; do :; done", background=True)
    # One that is being taken just now may be from before the writes.
    earlier = len(sandbox.get_metrics()) + 1
    sample = until(lambda: [it for it in sandbox.get_metrics()[earlier:] if it.cpu_used_pct > 5])[-1]
    assert 50 * MIB <= sample.mem_used < 80 * MIB and 20 * MIB <= sample.disk_used < 40 * MIB
    assert (sample.cpu_count, sample.mem_total) == (2, 1024 * MIB)

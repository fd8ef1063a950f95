"""What every isolation has to do alike. Each test runs on a server whose default is one of them."""

import os
import random
import shutil
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from e2b import CommandExitException, PtySize, Sandbox, Template, wait_for_file

from harness import BASE, MIB, isolations, kernel, until
from harness.hosts import Host, Hosts
from harness.isolations import ISOLATIONS
from harness.s3 import Mock
from harness.server import Box, Refused
from harness.world import HOST, NAME, OTHER, PRIVATE, World

#: It keeps a token in memory alone, and tells it to whoever asks.
KEEPER = """token=$(head -c 16 /dev/urandom | md5sum); rm -f /tmp/ask /tmp/answer; mkfifo /tmp/ask /tmp/answer
exec 3<>/tmp/ask; echo ready; while read -r _ <&3; do echo "$token" >/tmp/answer; done"""
HELLO = "hello from outside"


@pytest.fixture(scope="module", params=ISOLATIONS)
def isolation(request: pytest.FixtureRequest) -> str:
    return str(request.param)


@pytest.fixture(scope="module")
def shared_host(isolation: str, scratch: Path, world: World) -> Iterator[Host]:
    hosts = Hosts(Path(tempfile.mkdtemp(dir=scratch)), Mock(), BASE)
    hosts.flags = (
        *isolations.FLAGS,
        f"--default-isolation={isolation}",
        "--default-cpus=1",
        "--pool-max=8GiB",
    )
    before, host = kernel.inventory(scratch), hosts.first()
    yield host
    try:
        host.close()
        until(lambda: kernel.inventory(scratch) == before, 20)
        assert kernel.cgroups(host.owner) == []
    finally:
        hosts.close()
    shutil.rmtree(hosts.scratch)


@pytest.fixture
def host(shared_host: Host) -> Iterator[Host]:
    logged = shared_host.log.stat().st_size
    yield shared_host
    print(shared_host.log.read_bytes()[logged:].decode())
    if shared_host.process.poll() is not None:
        shared_host.start()
    shared_host.purge_all()


@pytest.fixture
def box(host: Host, isolation: str) -> Box:
    box = host.create()
    assert box.info()["isolation"] == isolation
    return box


def sdk(host: Host) -> dict[str, str]:
    return {"api_url": host.url, "sandbox_url": host.url, "api_key": host.key, "domain": "localhost"}


def begin(box: Box, script: str, **fields: object) -> str:
    """Returns once it has printed something."""
    command = box.spawn(script, **fields)
    until(lambda: box.output(command).stdout)
    return command


def token(box: Box) -> str:
    return box.out("echo >/tmp/ask; cat /tmp/answer", timeout_seconds=30)


def keep_token(box: Box) -> str:
    begin(box, KEEPER)
    return token(box)


def has_right_time(box: Box) -> bool:
    before, inside, after = time.time(), float(box.out("date +%s.%N")), time.time()
    return before - 0.5 < inside < after + 0.5


def test_commands_files_and_terminals_work_through_both_apis(host: Host, isolation: str) -> None:
    sandbox = Sandbox.create(metadata={"hibernal.isolation": isolation}, **sdk(host))
    box = Box(host, sandbox.sandbox_id)
    result = box.run("echo $WORD $(whoami) $(hostname); echo no >&2; exit 3", env={"WORD": "hi"})
    assert (result.stdout, result.stderr, result.code) == (b"hi user sandbox\n", b"no\n", 3)
    assert box.out("touch /root/own; stat -c %U /root/own /home/user", user="root") == "root\nuser"
    assert box.run("cat /etc/shadow").code == 1
    assert box.run("sleep 600", timeout_seconds=0.2).reason == "timed_out"
    assert box.out("seq 300000") == "\n".join(map(str, range(1, 300001)))
    assert (box.out("uname -r") == os.uname().release) == (isolation == "container")

    counter = sandbox.commands.run("wc -c", background=True, stdin=True)
    counter.send_stdin("x" * MIB)
    counter.close_stdin()
    assert counter.wait().stdout == f"{MIB}\n"
    family = begin(box, "setsid sleep 601 & echo begun; sleep 602")
    box.call("POST", f"commands/{family}/signal", json={"signal": 9})
    until(lambda: box.run("pgrep -x sleep").code == 1)

    with box.stream("GET", "watch?path=/workspace") as changes:
        next(changes)
        box.write("/workspace/noise", noise := os.urandom(4 * MIB))
        assert any("noise" in str(change) for change in changes)
    assert box.read("/workspace/noise") == noise
    assert [entry.name for entry in sandbox.files.list("/workspace")] == ["noise"]
    box.out("echo {} | hibernal checkpoint put plan --version 1; hibernal save")
    assert box.out("hibernal checkpoint get plan --accept 1") == "{}"

    terminal, output = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit 5\n")
    with pytest.raises(CommandExitException) as ended:
        terminal.wait(on_pty=output.append)
    assert ended.value.exit_code == 5 and b"30 100" in b"".join(output)


def test_kill_reaches_a_child_that_is_being_forked(box: Box, isolation: str) -> None:
    """Under gVisor, about one of these kills in 500 meets a fork at the wrong moment."""
    dice = random.Random(1)
    for _ in range(200 if isolation == "gvisor" else 10):
        command = box.spawn("touch file; setsid sleep 601 & sleep 602")
        time.sleep(dice.uniform(0, 0.04))
        box.call("POST", f"commands/{command}/signal", json={"signal": 9})
    until(lambda: box.run("pgrep -x sleep").code == 1)


def test_ports_and_egress_rules_hold_before_and_after_hibernation(host: Host) -> None:
    box = host.create(public_ports=[8000], network={"allow": [NAME]})

    def fetches(place: str) -> bool:
        result = box.run(f"curl -s --max-time 30 http://{place}/hello")
        assert result.code != 28, "a denial is a refusal, and never a wait"
        return result.stdout.decode() == HELLO

    def page() -> str:
        return httpx.get(f"{host.url}/page", headers={"Host": f"8000-{box.id}.localhost"}, timeout=60).text

    box.spawn("echo inside >page; exec python3 -m http.server --bind 127.0.0.1 8000")
    until(lambda: page() == "inside\n")
    assert fetches(NAME) and not fetches(OTHER)
    box.pause("hibernated")
    assert page() == "inside\n" and fetches(NAME) and not fetches(OTHER)
    box.call("PATCH", "network", json={"allow": ["*"]})
    assert fetches(OTHER) and not any(fetches(place) for place in [PRIVATE[0], f"{HOST}:{host.port}"])


def test_limits_hold_and_the_disk_can_grow(host: Host, isolation: str) -> None:
    with host.running_with("--pids=40"):
        box = host.create(cpus=1, memory_bytes=256 * MIB, disk_bytes=64 * MIB)
        assert box.out("nproc") == "1"
        crowd = box.run("for n in $(seq 200); do sleep 600 >/dev/null 2>&1 & echo $n; done")
        most = 100 if isolation == "gvisor" else 40
        assert 20 < int(crowd.stdout.split()[-1]) < most and b"fork" in crowd.stderr
        box.pause("stopped")
    # The freeze for a save cuts a read of /dev/zero short, as a signal does.
    fill = "dd if=/dev/zero of=big bs=1M count=150 iflag=fullblock conv=fsync"
    assert box.run(fill).code == 1 and 32 * MIB < int(box.out("stat -c %s big")) < 110 * MIB
    host.cli("resize", box.id, "--disk=400MiB")
    box.out(fill)

    with suppress(Refused):
        assert box.run("tail /dev/zero").reason == "out_of_memory"
    if isolation == "gvisor":
        until(lambda: box.state() == ("stopped", "guest_died"))
        assert "memory" in box.info()["recovery"]["detail"]
    else:
        assert box.info()["recovery"] is None
    assert int(box.out("stat -c %s big")) == 150 * MIB


def test_every_sleep_keeps_what_it_promises_and_nothing_runs_meanwhile(box: Box) -> None:
    kept, boot = keep_token(box), box.boot_id()
    ticker = begin(
        box, "echo begun; while date +%s.%N >>/tmp/ticks; do sleep 0.01; done", timeout_seconds=3600
    )
    for depth in ["frozen", "hibernated", "archived"]:
        box.pause()
        asleep = time.time()
        box.save()
        box.pause(depth)
        # The clock is set only where it is off by more than this.
        until(lambda: time.time() > asleep + 1)  # noqa: B023
        awake = time.time()
        assert token(box) == kept and box.boot_id() == boot and has_right_time(box)
        assert [
            tick
            for tick in map(float, box.out("cat /tmp/ticks").split())
            if asleep + 0.3 < tick < awake - 0.3
        ] == []
    assert box.output(ticker).code is None

    box.out("echo last >/tmp/word")
    box.pause("stopped")
    assert box.out("cat /tmp/word") == "last" and box.boot_id() != boot and box.info()["recovery"] is None


def test_stopped_process_stays_stopped_and_holds_up_no_dump(box: Box, isolation: str) -> None:
    pid = box.output(begin(box, "sleep 600 & kill -STOP $!; echo $!; sleep 601")).stdout.decode().strip()
    until(lambda: box.out(f"ps -o stat= {pid}").startswith("T"))
    if isolation == "container" and (kernel.CGROUPS / "freezer").exists():
        with pytest.raises(Refused, match="is stopped, as by Ctrl-Z"):
            box.pause("hibernated")
    else:
        box.pause("hibernated")
    assert box.out(f"ps -o stat= {pid}").startswith("T")


def test_busy_process_tree_does_not_notice_many_pauses(box: Box) -> None:
    loops = "(while :; do (true | true); done) & (while :; do /bin/true; done) &"
    script = f"{loops} echo begun; sleep 600 & wait"
    commands = [begin(box, script), begin(box, script, terminal={"cols": 80, "rows": 24})]
    for _ in range(20):
        box.pause()
        box.out("true")
    assert [box.output(command).code for command in commands] == [None, None]


def test_paused_time_does_not_count_toward_a_timeout(box: Box) -> None:
    command = begin(box, "echo begun; until [ -e go ]; do sleep 0.05; done", timeout_seconds=4)
    box.pause()
    over = time.time() + 4
    until(lambda: time.time() > over)
    box.write("go", b"")
    assert box.output(command, follow=True).code == 0


def test_forks_and_snapshots_have_the_memory_and_fresh_randomness(
    host: Host, box: Box, isolation: str
) -> None:
    kept = keep_token(box)
    keyed = begin(
        box, "echo begun; until [ -e go ]; do sleep 0.02; done; touch ran", env={"HIBERNAL_OP": "job"}
    )
    box.out("echo first >word")
    forks, snapshot = box.fork(count=2), box.snapshot()
    box.out("echo second >word")
    copies = [*forks, host.create(template=snapshot)]
    assert len({it.out("head -c 16 /dev/urandom | md5sum") for it in [*copies, box]}) == 4
    for copy in copies:
        assert (token(copy), copy.out("touch go; cat word")) == (kept, "first") and has_right_time(copy)
        assert copy.info()["isolation"] == isolation and copy.run("ls ran").code != 0
    assert forks[0].output(keyed, follow=True).code == 137
    box.out("touch go")
    assert box.output(keyed, follow=True).code == 0

    box.roll_back(snapshot)
    assert (token(box), box.out("cat word")) == (kept, "first")
    box.call("POST", "reset", json={"to": "template"})
    assert box.run("ls word").code == 2


def test_restarted_server_adopts_sandboxes_whatever_it_was_doing(host: Host, box: Box) -> None:
    kept, boot = keep_token(box), box.boot_id()
    # A server that dies under this has read a part of a frame.
    flood = begin(box, "yes")
    with box.stream("GET", f"commands/{flood}/output", params={"follow": True}) as lines:
        next(lines)
        host.restart()
    box.call("POST", f"commands/{flood}/signal", json={"signal": 9})
    assert token(box) == kept
    box.pause()
    host.restart()
    assert box.state()[0] == "frozen" and token(box) == kept
    for step in ["pause.recorded", "hibernate.dumped", "hibernate.recorded", "restore.wired", "restore.done"]:
        host.restart(crash_at=step)
        with suppress(httpx.TransportError):
            box.pause("hibernated")
            box.resume()
        host.process.wait(60)
        host.start()
        assert token(box) == kept, step
    assert box.boot_id() == boot


def test_sandbox_that_crashes_is_stopped_with_its_reason_and_its_disk(box: Box, isolation: str) -> None:
    box.out("echo kept >word; sync")
    if isolation == "microvm":
        with pytest.raises(Refused):
            box.run("echo c >/proc/sysrq-trigger", user="root")
    else:
        for pid in kernel.processes(box.server.owner, box.id):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
    until(lambda: box.state() == ("stopped", "guest_died"))
    assert isolation != "microvm" or "Kernel panic" in box.info()["recovery"]["detail"]
    assert box.out("cat word") == "kept"


def test_template_with_a_start_command_begins_from_its_memory(host: Host) -> None:
    start = f"(until [ -p /tmp/ask ]; do sleep 0.1; done; touch /tmp/up) & {KEEPER.replace(chr(10), '; ')}"
    template = Template().from_template("base").set_start_cmd(start, wait_for_file("/tmp/up"))
    Template.build(template, "warm", cpu_count=1, memory_mb=512, **sdk(host))
    first, second = (host.create(template="warm") for _ in range(2))
    assert token(first) == token(second) and has_right_time(second)


def test_second_pool_recovers_files_and_memory_from_the_store_alone(hosts: Hosts, isolation: str) -> None:
    hosts.flags = (*hosts.flags, *isolations.FLAGS, f"--default-isolation={isolation}", "--default-cpus=1")
    first = hosts.first()
    sleeper, writer, paused = (first.create(disk_bytes=256 * MIB) for _ in range(3))
    kept = keep_token(sleeper)
    sleeper.pause("hibernated")
    for box in [writer, paused]:
        box.save()
    first.settle()

    # Nobody asks for these saves, and nothing inside calls fsync.
    stored = sum(hosts.bucket.objects().values())
    for box in [writer, paused]:
        box.out("mkdir /tmp/new; head -c 100000 /dev/urandom >/tmp/new/noise")
    noises = [box.read("/tmp/new/noise") for box in [writer, paused]]
    paused.pause()
    # A VM's write can take this long to show as lag.
    shown = time.time() + 1.25
    until(
        lambda: time.time() > shown and all(box.info()["save_lag_seconds"] == 0 for box in [writer, paused])
    )
    assert sum(hosts.bucket.objects().values()) - stored < 2 * MIB
    first.cli("verify")

    second = hosts.replace(first)
    assert token(second.adopt(sleeper)) == kept
    assert [second.adopt(box).read("/tmp/new/noise") for box in [writer, paused]] == noises

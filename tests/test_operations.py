"""Commands with keys, through every kind of crash."""

import itertools
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from e2b import CommandExitException, Sandbox, SandboxException

from harness import BINARY, kernel, until
from harness.effects import Effects
from harness.hosts import Hosts
from harness.interpreter import Python
from harness.s3 import Request
from harness.server import KEY, Box, Refused, Result, Server

STEPS = ["noted", "intended", "started", "ended", "saved", "recorded", "published"]
WAITING = "echo begun; until [ -e /tmp/go ]; do sleep 0.02; done; echo ran >>/tmp/runs; echo ended"


def once(box: Box, key: str, script: str) -> Result:
    return box.run(script, env={"HIBERNAL_OP": key})


def begin(box: Box, key: str, script: str = WAITING) -> str:
    command = box.spawn(script, env={"HIBERNAL_OP": key})
    until(lambda: box.output(command).stdout)
    return command


def state(box: Box, key: str) -> str:
    return str(box.call("GET", f"operations/{key}")["state"])


def retry_to_the_end(box: Box, key: str, effects: Effects) -> str:
    """As a careful caller does. Returns how the first retry was answered."""
    try:
        result = once(box, key, effects.command(key))
        answer = result.retry or "ran"
        assert (result.stdout, result.code) == (b"done\n", 0) and box.read(f"/{key}") == b"ran\n"
    except Refused as refusal:
        assert refusal.code == "outcome_unknown" and effects.counts[key] <= 1
        answer = "unknown"
        box.call("POST", f"operations/{key}/settle", json={"ran": effects.counts[key] == 1})
    assert once(box, key, effects.command(key)).code == 0 and effects.counts[key] == 1
    return answer


def test_server_killed_at_any_step_never_repeats_the_effect(hosts: Hosts, effects: Effects) -> None:
    box, answers = (host := hosts.first()).create(), {}
    for step in STEPS:
        host.restart(crash_at=f"operation.{step}")
        with suppress(httpx.TransportError):
            once(box, step, effects.command(step))
        host.process.wait(60)
        host.start()
        answers[step] = retry_to_the_end(box, step, effects)
        # The journal of this guest would otherwise bring the next crash on early.
        box.pause("stopped")
    assert [step for step in STEPS if answers[step] == "unknown"] == ["noted", "intended"]


def test_host_lost_at_any_step_never_repeats_the_effect(hosts: Hosts, effects: Effects) -> None:
    box, answers = (host := hosts.first()).create(), []
    for step in STEPS:
        box.pause("stopped")
        host.restart(crash_at=f"operation.{step}")
        with suppress(httpx.TransportError):
            once(box, step, effects.command(step))
        host.process.wait(60)
        box = (host := hosts.replace(host)).adopt(box)
        answers.append(retry_to_the_end(box, step, effects))
    assert answers == ["ran", *["unknown"] * 5, "replayed"]


@pytest.mark.long
def test_host_lost_at_any_store_operation_never_repeats_the_effect(hosts: Hosts, effects: Effects) -> None:
    box, answers = (host := hosts.first()).create(save_interval_seconds=3600), set()
    # The intent and the receipt are two operations each, and the save between them three.
    for fatal, lands in itertools.product(range(7), [False, True]):
        box.out("true")
        box.save()
        host.settle()
        key, counter = f"at-{fatal}-{lands}", itertools.count()

        def hook(request: Request) -> int | None:
            if (number := next(counter)) == fatal:  # noqa: B023
                host.kill()  # noqa: B023
                if lands:  # noqa: B023
                    hosts.backend.answer(request)
            return 500 if number >= fatal else None  # noqa: B023

        host.gateway.hook = hook
        with pytest.raises(httpx.TransportError):
            once(box, key, effects.command(key))
        box = (host := hosts.replace(host)).adopt(box)
        answers.add(retry_to_the_end(box, key, effects))
    assert answers == {"ran", "unknown", "replayed"}


def test_client_killed_at_any_step_never_repeats_the_effect(hosts: Hosts, effects: Effects) -> None:
    box = (host := hosts.first()).create(save_interval_seconds=3600)
    env = os.environ | {"HIBERNAL_URL": host.url, "HIBERNAL_API_KEY": KEY}
    for fatal in range(8):
        box.save()
        key, counter, killed = f"at-{fatal}", itertools.count(), threading.Event()
        command = [str(BINARY), "exec", box.id, f"--op={key}", "-n", "--", "sh", "-c", effects.command(key)]

        def hook(_: Request) -> None:
            if next(counter) == fatal < 7:  # noqa: B023
                client.kill()  # noqa: B023
                killed.set()  # noqa: B023

        with host.gateway.hooked(hook):
            if fatal == 7:
                effects.answering.clear()
            client = subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL)
            # The last one dies while its command is running.
            until(lambda: killed.is_set() or fatal == 7 and effects.counts[key])  # noqa: B023
            client.kill()
            client.wait()
            effects.answering.set()
        # Its receipt is written although nobody listens.
        until(lambda: state(box, key) == "done")  # noqa: B023
        assert retry_to_the_end(box, key, effects) == "replayed"


def test_retries_follow_a_running_command_and_then_replay_it_without_waking(box: Box) -> None:
    script = f"{WAITING}; echo warning >&2; exit 3"
    begin(box, "job", script)
    with pytest.raises(Refused, match="still running"):
        box.call("POST", "operations/job/settle", json={"ran": False})
    box.pause("hibernated")
    with ThreadPoolExecutor(4) as threads:
        retries = [threads.submit(once, box, "job", script) for _ in range(4)]
        box.out("touch /tmp/go")
    box.pause("stopped")
    for result in [*(retry.result() for retry in retries), once(box, "job", script)]:
        assert (result.stdout, result.stderr, result.code) == (b"begun\nended\n", b"warning\n", 3)
    assert box.state()[0] == "stopped" and box.read("/tmp/runs") == b"ran\n"


def test_concurrent_first_tries_run_once_whichever_way_the_key_is_given(
    server: Server, sandbox: Sandbox
) -> None:
    box, script = Box(server, sandbox.sandbox_id), "od -An -N8 -tx8 /dev/urandom | tee -a /tmp/runs"
    argv = ["/bin/bash", "-l", "-c", script]
    ways = [
        lambda: sandbox.commands.run(script, envs={"HIBERNAL_OP": "ü/1"}).stdout.encode(),
        lambda: server.cli("exec", box.id, "--op=ü/1", "--", *argv).stdout,
        lambda: (
            box.collect(
                "POST", "commands", json={"argv": argv}, headers={"Idempotency-Key": "ü/1".encode()}
            ).stdout
        ),
    ]
    with ThreadPoolExecutor(9) as threads:
        assert set(threads.map(lambda way: way(), ways * 3)) == {box.read("/tmp/runs")}
    assert "exited (0)" in server.cli("op", "info", box.id, "ü/1").stdout.decode()
    for _ in range(2):
        with pytest.raises(CommandExitException) as failure:
            sandbox.commands.run("echo no >&2; exit 7", envs={"HIBERNAL_OP": "fails"})
        assert (failure.value.exit_code, failure.value.stderr) == (7, "no\n")


def test_same_key_with_another_command_is_a_conflict(box: Box) -> None:
    once(box, "job", "true")
    for fields in [
        {"argv": ["false"]},
        {"cwd": "/tmp"},
        {"user": "root"},
        {"env": {"HIBERNAL_OP": "job", "A": ""}},
    ]:
        with pytest.raises(Refused, match="conflict: the key .job. was used for another command"):
            box.run("true", **{"env": {"HIBERNAL_OP": "job"}} | fields)
    assert once(box.server.create(), "job", "echo other").stdout == b"other\n"


def test_unknown_outcome_runs_nothing_until_it_is_settled(server: Server, sandbox: Sandbox) -> None:
    box = Box(server, sandbox.sandbox_id)
    for key in ["ran", "not-run"]:
        next(iter(sandbox.commands.run(WAITING, envs={"HIBERNAL_OP": key}, background=True)))
    box.pause("stopped")
    box.resume()
    box.out("touch /tmp/go")
    with pytest.raises(SandboxException, match='the outcome of operation "ran" is unknown'):
        sandbox.commands.run(WAITING, envs={"HIBERNAL_OP": "ran"})

    def retry(key: str) -> tuple[int, bytes]:
        done = server.cli("exec", box.id, f"--op={key}", "--", "/bin/bash", "-l", "-c", WAITING, check=False)
        return done.returncode, done.stdout

    assert retry("ran") == retry("not-run") == (123, b"")
    assert server.cli("op", "ls", box.id, "--unknown").stdout.count(b"unknown") == 2
    for _ in range(2):
        server.cli("op", "settle", box.id, "ran", "--ran", "--code=4")
        server.cli("op", "settle", box.id, "not-run", "--not-run")
    assert (retry("ran"), retry("not-run")) == ((4, b""), (0, b"begun\nended\n"))
    assert (
        b"cannot be settled" in server.cli("op", "settle", box.id, "not-run", "--not-run", check=False).stderr
    )
    assert box.read("/tmp/runs") == b"ran\n"


def test_command_that_cannot_start_leaves_its_key_free(box: Box) -> None:
    with pytest.raises(Refused, match="does not exist"):
        box.run("echo here", cwd="/tmp/later", env={"HIBERNAL_OP": "job"})
    box.out("mkdir /tmp/later")
    assert box.out("echo here", cwd="/tmp/later", env={"HIBERNAL_OP": "job"}) == "here"


@pytest.mark.parametrize("key", ["", "k" * 256, "k" * 100_000, "job\r", " job", ".."], ids=range(6))
def test_unfit_key_is_refused(box: Box, key: str) -> None:
    with pytest.raises(Refused, match="invalid: .*(from 1 to 255 bytes|is no key)"):
        once(box, key, "touch /tmp/ran")
    assert box.run("ls /tmp/ran").code != 0


def test_store_that_is_down_refuses_the_start_and_holds_back_the_result(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    box.save()
    with host.gateway.hooked(lambda _: 503), pytest.raises(Refused, match="unavailable: .*was not started"):
        once(box, "job", WAITING)
    assert box.call("GET", "commands") == []
    begin(box, "job")
    with host.gateway.hooked(lambda _: 503):
        box.out("touch /tmp/go")
        with pytest.raises(Refused, match="has ended, but its receipt is not saved"):
            once(box, "job", WAITING)
    until(lambda: state(box, "job") == "done")
    assert once(box, "job", WAITING).stdout == b"begun\nended\n"
    box = hosts.replace(host).adopt(box)
    assert once(box, "job", WAITING).retry == "replayed" and box.read("/tmp/runs") == b"ran\n"


def test_replay_says_when_its_files_were_rolled_back(hosts: Hosts) -> None:
    box = (host := hosts.first("--keep-saves=off")).create()

    def replays(box: Box) -> list[str | None]:
        return [once(box, key, f"touch /{key}").retry for key in ["first", "second"]]

    once(box, "first", "touch /first")
    point = box.snapshot()
    once(box, "second", "touch /second")
    undo = box.roll_back(point)
    (fork,) = box.fork()
    assert replays(box) == replays(fork) == ["replayed", "rolled_back"] and box.run("ls /second").code != 0
    assert (
        b"its files were rolled back"
        in host.cli("exec", box.id, "--op=second", "--", "sh", "-c", "touch /second").stderr
    )
    box.roll_back(undo)
    host.settle()
    host.cli("gc")
    host = hosts.replace(host)
    assert replays(host.adopt(box)) == ["replayed", "replayed"]
    assert replays(host.adopt(fork)) == ["replayed", "rolled_back"]
    # A snapshot is a template, and has no keys.
    assert once(host.create(template=point), "first", "touch /first").retry is None


def test_reset_refuses_old_keys_and_destroys_their_output(hosts: Hosts) -> None:
    def log() -> bytes:
        return b"".join(map(hosts.bucket.read, hosts.bucket.objects("default/operations")))

    box = (host := hosts.first()).create()
    once(box, "job", "echo secret")
    assert b"secret" in log()
    host.cli("reset", box.id)
    host.settle()
    assert b"secret" not in log() and b"c2VjcmV0" not in log()
    box = (host := hosts.replace(host)).adopt(box)
    with pytest.raises(Refused, match="from before a reset"):
        once(box, "job", "echo secret")
    box.remove(purge=True)
    host.settle()
    assert log() == b""


def test_damaged_entry_of_the_log_is_named_and_repaired(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    once(box, "job", "echo out")
    hosts.bucket.corrupt(entry := max(hosts.bucket.objects("default/operations")))
    assert entry in host.cli("verify", check=False).stdout.decode()
    host.cli("verify", "--repair")
    assert once(hosts.replace(host).adopt(box), "job", "echo out").retry == "replayed"


@pytest.mark.parametrize("copy", ["fork", "snapshot", "rollback", "recovery", "crash"])
def test_keyed_command_in_a_copy_of_memory_is_killed_before_it_runs(hosts: Hosts, copy: str) -> None:
    box = (host := hosts.first()).create()
    (python := Python(box))("x = 7")
    once(box, "daemon", "sleep 1000 >/dev/null 2>&1 &")
    # It never waits, and so would write if it got a single turn on a CPU.
    busy = "echo begun; setsid sh -c 'while :; do echo >>/count; done' & while :; do echo >>/count; done"
    begin(box, "job", busy)
    box.pause("hibernated")
    size = int(host.create(template=box.snapshot(memory=False)).out("wc -c </count"))
    match copy:
        case "fork":
            (box,) = box.fork()
        case "snapshot":
            box = host.create(template=box.snapshot())
        case "recovery":
            host.settle()
            box = hosts.replace(host).adopt(box)
        case _:
            box.roll_back(box.snapshot())
    if copy == "crash":
        host.restart(crash_at="restore.done")
        host.cli("resume", box.id, check=False)
        host.process.wait(60)
        host.start()
    assert python.within(box)("x") == 7 and int(box.out("wc -c </count")) == size
    assert "count" not in (processes := box.out("ps")) and "sleep 1000" in processes
    if copy != "snapshot":
        with pytest.raises(Refused, match="outcome_unknown"):
            once(box, "job", busy)


def test_fork_of_a_running_sandbox_leaves_the_command_to_the_original(box: Box) -> None:
    command = begin(box, "job")
    (fork,) = box.fork()
    for sandbox in [box, fork]:
        sandbox.out("touch /tmp/go")
    assert once(box, "job", WAITING).code == 0 and fork.output(command, follow=True).code == 137
    fork.pause()
    assert fork.output(command).code == 137 and state(fork, "job") == "unknown"
    assert fork.run("ls /tmp/runs").code != 0


def test_large_output_replays_with_its_cut_stated(server: Server, sandbox: Sandbox) -> None:
    first, again = (sandbox.commands.run("seq 200000", envs={"HIBERNAL_OP": "job"}) for _ in range(2))
    lost = len(first.stdout) - len(again.stdout)
    assert first.stdout.endswith(again.stdout) and len(again.stdout) > 100_000
    assert again.stderr == f"hibernal: the first {lost} bytes of output are no longer kept\n"


def test_command_that_is_held_before_it_starts_is_not_taken_for_lost(hosts: Hosts) -> None:
    box = (host := hosts.first()).create(max_lag_seconds=0.5)
    box.save()
    with ThreadPoolExecutor(2) as threads:
        with host.gateway.stalling(lambda request: request.writes("saves/")):
            box.out("touch /file")
            until(lambda: box.info()["held"])
            first = threads.submit(once, box, "job", "echo ran")
            until(lambda: len(kernel.processes(host.owner)) > 1)
            box.pause()
            assert isinstance(first.exception(), Refused)
            retry = threads.submit(once, box, "job", "echo ran")
            until(lambda: box.state()[0] == "running")
        assert (retry.result().stdout, retry.result().retry) == (b"ran\n", "attached")


def test_long_command_keeps_its_output_whatever_has_run_meanwhile(box: Box) -> None:
    begin(box, "job")
    for _ in range(40):
        box.run("head -c 262000 /dev/zero")
    box.out("touch /tmp/go")
    until(lambda: state(box, "job") == "done")
    assert once(box, "job", WAITING).stdout == b"begun\nended\n"

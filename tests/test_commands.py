import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import CommandExitException, PtySize, Sandbox, TimeoutException

from harness import MIB, until
from harness.server import Box, Refused, Server


def test_background_child_does_not_hold_the_call_and_may_go_on_writing(box: Box) -> None:
    box.out("mkfifo gate")
    pid = box.out("(cat gate; seq 200000; echo late >&2; touch survived; sleep 300) & echo $!")
    box.out("echo >gate")
    until(lambda: box.run("test -e survived").code == 0)
    assert box.run(f"kill -0 {pid}").code == 0


def test_e2b_call_stays_open_until_background_children_close_their_output(sandbox: Sandbox) -> None:
    assert sandbox.commands.run("(sleep 0.3; echo child) & echo parent").stdout == "parent\nchild\n"


def test_nothing_waits_for_input_that_will_never_come(box: Box) -> None:
    assert box.out("cat") == ""
    assert box.out("cat <<END\nno final newline\nEND") == "no final newline"
    assert Sandbox.connect(box.id).commands.run("cat; cat <<END\ntext\nEND").stdout == "text\n"


def test_timeout_kills_everything_that_the_command_started_and_nothing_else(box: Box) -> None:
    box.spawn("sleep 301")
    result = box.run("setsid sleep 300 & (setsid sh -c 'sleep 300 &' &); sleep 300", timeout_seconds=2)
    assert (result.code, result.reason) == (137, "timed_out")
    until(lambda: box.out("pgrep -a sleep | cut -d' ' -f2-") == "sleep 301")


def test_e2b_timeout_kills_the_process_and_is_reported_as_one(sandbox: Sandbox) -> None:
    with pytest.raises(TimeoutException):
        sandbox.commands.run("sleep 300", timeout=1)
    until(lambda: sandbox.commands.list() == [])


def test_time_asleep_does_not_count_toward_a_timeout(box: Box) -> None:
    command = box.spawn("cat", stdin=True, timeout_seconds=3)
    box.pause()
    time.sleep(3.5)
    box.call("POST", f"commands/{command}/input?close=true", content=b"still here")
    assert (box.output(command, follow=True).stdout, box.output(command).code) == (b"still here", 0)


@pytest.mark.long
@pytest.mark.parametrize("pause", [True, False])
def test_client_that_never_reads_silences_nobody_and_costs_no_memory(
    server: Server, box: Box, pause: bool
) -> None:
    server.peak_memory()
    before = server.peak_memory()
    with box.stream("POST", "commands", json={"argv": ["yes"]}) as stalled:
        command = next(stalled)["id"]
        if pause:
            box.pause()
            box.resume()
        received = 0
        with box.stream("GET", f"commands/{command}/output?follow=true") as lines:
            while received < 200 * MIB:
                received += len(next(lines).get("text", ""))
    assert server.peak_memory() - before < 32 * MIB


def test_output_is_exact_and_all_of_it_precedes_the_exit(sandbox: Sandbox) -> None:
    assert sandbox.commands.run("printf hello").stdout == "hello"
    assert sandbox.commands.run(r"printf 'a\n\nb'; printf '\r\n' >&2").stdout == "a\n\nb"
    slowly = sandbox.commands.run("seq 1 1000000", on_stdout=lambda _: time.sleep(0.005))
    assert slowly.stdout == "".join(f"{number}\n" for number in range(1, 1_000_001))


def test_output_is_cut_between_characters_and_invalid_bytes_still_pass(box: Box) -> None:
    script = r"""python -c 'print("語" * 100000, end="")'; printf '\350\252'; sleep 0.3; printf '\236'"""
    with box.stream("POST", "commands", json={"argv": ["sh", "-c", script]}) as lines:
        assert "".join(line["text"] for line in lines if line["type"] == "stdout") == "語" * 100_001
    assert Sandbox.connect(box.id).commands.run(script).stdout == "語" * 100_001
    assert box.run(r"printf '\377\000a\350\252'").stdout == b"\xff\0a\xe8\xaa"


def test_orphans_are_reaped_and_no_exit_code_is_lost(box: Box) -> None:
    orphans = box.spawn("for i in $(seq 1000); do (true &); done")
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda _: box.run("exit 7").code, range(200))) == [7] * 200
    assert box.output(orphans, follow=True).code == 0
    until(lambda: "Z" not in box.out("ps -e -o stat="))
    records = box.call("GET", "commands?limit=1000")
    assert [record["exit"]["code"] for record in records if record["argv"][-1] == "exit 7"] == [7] * 200


def test_output_replays_from_an_offset_and_says_what_was_dropped(box: Box) -> None:
    running = box.spawn("printf 0123456789; sleep 300")
    until(lambda: box.output(running).stdout)
    assert (box.output(running, offset=4).stdout, box.output(running).code) == (b"456789", None)
    long = box.spawn("head -c 5M /dev/zero; printf end")
    box.output(long, follow=True)
    with box.stream("GET", f"commands/{long}/output") as stream:
        _, lost, *kept, _ = stream
    assert (lost["type"], lost["offset"], lost["length"]) == ("lost", 0, kept[0]["offset"])
    assert lost["length"] + sum(len(line["text"]) for line in kept) == 5 * MIB + 3


def test_users_directories_and_variables(server: Server) -> None:
    box = server.create(env={"A": "sandbox", "B": "sandbox"})
    assert box.out("echo $(id -un) $PWD $A $B $(umask)", env={"B": "$x"}) == "user /home/user sandbox $x 0022"
    assert box.out("echo $(id -un) $PWD $HOME", user="root", cwd="/etc") == "root /etc /root"
    assert box.out("sudo id -u; id -Gn; stat -c %U /workspace").split("\n") == ["0", "user sudo", "user"]
    with pytest.raises(Refused, match="unknown_user"):
        box.run("true", user="nobody-here")
    with pytest.raises(Refused, match="invalid.*/missing"):
        box.run("true", cwd="/missing")
    missing = box.collect("POST", "commands", json={"argv": ["no-such-program"]})
    assert missing.code == 127 and b"no-such-program" in missing.stderr


def test_base_template_has_the_tools_that_agents_expect(box: Box) -> None:
    box.out("python -m venv env && env/bin/pip --version && node -e 0 && npm --version && git --version")
    assert box.out("tput -T xterm-256color colors") == "256"


def test_terminal_takes_keys_and_a_new_size(sandbox: Sandbox) -> None:
    terminal, output = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=30, cols=100))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; exit 5\n")
    with pytest.raises(CommandExitException) as ended:
        terminal.wait(on_pty=output.append)
    assert ended.value.exit_code == 5 and b"30 100" in b"".join(output)


def test_large_input_reaches_a_command_whole(sandbox: Sandbox) -> None:
    counter = sandbox.commands.run("wc -c", background=True, stdin=True)
    counter.send_stdin("x" * 3 * MIB)
    counter.close_stdin()
    assert counter.wait().stdout == f"{3 * MIB}\n"


def test_killing_a_sandbox_fails_its_running_calls(sandbox: Sandbox) -> None:
    running = sandbox.commands.run("sleep 300", background=True)
    sandbox.kill()
    with pytest.raises(TimeoutException, match="killed"):
        running.wait()

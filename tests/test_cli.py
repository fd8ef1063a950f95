import json
import os
import pty
import random
import signal
import subprocess
from pathlib import Path

import pytest

from harness import BINARY, GIB, MIB, sh, until
from harness.server import KEY, Box, Server


def text(server: Server, *arguments: str) -> str:
    return server.cli(*arguments).stdout.decode()


def local(server: Server) -> list[str]:
    """The command as someone on the server's machine gives it, with no variables."""
    return [str(BINARY), f"--data-dir={server.directory}"]


def test_a_sandboxs_whole_life(server: Server) -> None:
    id = text(
        server, "create", "--name=work", "--cpus=1", "--disk=2GiB", "--metadata=task=1", "-e", "A=b=c"
    ).strip()
    assert text(server, "exec", "work", "--", "sh", "-c", "echo $A $(nproc)") == "b=c 1\n"
    server.cli("resize", "work", "--memory", "256 MiB")
    server.cli("pause", "work", "--to", "stopped")
    info = json.loads(text(server, "info", id, "--json"))
    assert (info["state"], info["memory_bytes"], info["disk_bytes"]) == ("stopped", 256 * MIB, 2 * GIB)
    assert (info["saved_at"], info["save_lag_seconds"], info["recovery"]) == (None, None, None)
    assert text(server, "ls", "--metadata=task=1").splitlines()[1].split()[:3] == [id, "work", "stopped"]
    server.cli("resume", "work")
    server.cli("deadline", "work", "1h", "--on-deadline=stop")
    assert "stop at" in text(server, "info", "work")
    assert text(server, "port", "work", "80", "--publish") == f"http://80-{id}.localhost:{server.port}\n"
    server.cli("rm", "work")
    assert (text(server, "ls", "-q"), id in text(server, "ls", "--all")) == ("", True)
    server.cli("undelete", "work")
    failed = server.cli("rm", "--purge", "missing", "work", check=False)
    assert (failed.returncode, failed.stderr) == (1, b'hibernal: sandbox "missing" was not found\n')
    events = [line.split()[2] for line in text(server, "events", id).splitlines()[1:]]
    assert events == ["created", "resized", "stopped", "booted", "port", "removed", "undeleted", "purged"]


def test_exec_passes_streams_and_the_exit_code_through(server: Server) -> None:
    box, data = server.create(wake_on_access=False), random.Random(0).randbytes(5 * MIB)
    box.pause()
    done = server.cli(
        "exec", box.id, "--", "sh", "-c", "cat; echo oops >&2; exit 42", input=data, check=False
    )
    assert (done.returncode, done.stdout == data, done.stderr) == (42, True, b"oops\n")
    assert server.cli("exec", box.id, "head", "-c", "3", input=data).stdout == data[:3]
    assert (
        text(server, "exec", box.id, "--", "printf", "%s|", "$HOME", "a b", "--user") == "$HOME|a b|--user|"
    )
    assert server.cli("exec", "missing", "true", check=False).returncode == 125


def test_interrupt_and_a_closed_pipe_reach_the_command(server: Server, box: Box) -> None:
    script = "trap 'exit 9' INT; echo ready; sleep 300"
    with subprocess.Popen(
        [*local(server), "exec", "-n", box.id, "sh", "-c", script], stdout=subprocess.PIPE
    ) as cli:
        assert cli.stdout.readline() == b"ready\n"
        until(lambda: box.run("pgrep sleep").code == 0)
        cli.send_signal(signal.SIGINT)
        assert cli.wait() == 9
    assert sh(f"{' '.join(local(server))} exec -n {box.id} yes 2>&1 | head -n 1") == "y\n"
    until(lambda: box.call("GET", "commands?running=true") == [])


def test_detached_command_shows_in_ps_and_logs(server: Server, box: Box) -> None:
    script = "echo one; until [ -e go ]; do sleep 0.1; done; echo two # \x1b[2J"
    command = text(server, "exec", box.id, "--detach", "--", "sh", "-c", script).strip()
    listing = text(server, "ps", box.id)
    assert listing.splitlines()[1].split()[0] == command and "\x1b" not in listing
    until(lambda: text(server, "logs", box.id) == "one\n")
    box.write("go", b"")
    assert text(server, "logs", "-f", box.id, command) == "one\ntwo\n"
    assert "exited (0)" in text(server, "ps", "--all", box.id)


def test_shell_is_interactive(server: Server, box: Box) -> None:
    ours, theirs = pty.openpty()
    shell = subprocess.Popen([*local(server), "shell", box.id], stdin=theirs, stdout=theirs)
    seen = b""
    for prompt, keys in [(b"user@sandbox", b"tty\r"), (b"/dev/pts/", b"exit 3\r")]:
        while prompt not in seen:
            seen += os.read(ours, 1000)
        os.write(ours, keys)
    assert shell.wait() == 3


def test_cp_copies_files_and_trees_in_every_direction(server: Server, box: Box, tmp_path: Path) -> None:
    other = server.create()
    sh(f"""cd {tmp_path}; mkdir -p 'my tree/sub/empty'; cd 'my tree'
        echo run >sub/tool; chmod 755 sub/tool; ln -s sub/tool link; echo hidden >.a:b""")
    server.cli("cp", f"{tmp_path}/my tree", f"{box.id}:/workspace")
    assert box.out("stat -c '%U %a' '/workspace/my tree/sub/tool'") == "user 755"
    server.cli("cp", f"{box.id}:/workspace/my tree", f"{other.id}:renamed")
    server.cli("cp", f"{other.id}:renamed", f"{tmp_path}/back")
    sh(f"cd {tmp_path}; diff -r --no-dereference 'my tree' back; test -x back/sub/tool")
    server.cli("cp", f"{tmp_path}/back/sub/tool", f"{box.id}:")
    server.cli("cp", f"{box.id}:tool", str(tmp_path))
    assert (tmp_path / "tool").read_text() == "run\n" and os.access(tmp_path / "tool", os.X_OK)
    failed = server.cli("cp", f"{box.id}:missing", f"{tmp_path}/tool", check=False)
    assert b"/home/user/missing" in failed.stderr and (tmp_path / "tool").read_text() == "run\n"


def test_reports_on_the_machine(server: Server, box: Box) -> None:
    works = {finding["name"]: finding["ok"] for finding in json.loads(text(server, "doctor", "--json"))}
    assert {name for name in works if not works[name]} <= {"gvisor", "microvm"} < set(works)
    assert "1 running" in subprocess.check_output([*local(server), "status"], text=True)
    exported = sh(f'eval "$({" ".join(local(server))} env)"; echo $E2B_API_KEY $E2B_SANDBOX_URL')
    assert exported.split() == [KEY, server.url]
    assert "_hibernal" in sh(f"source <({BINARY} completions bash); complete -p hibernal")


def test_key_file_is_never_sent_to_another_server(server: Server) -> None:
    env = os.environ | {"HIBERNAL_URL": "http://203.0.113.10"}
    done = subprocess.run([*local(server), "ls"], env=env, capture_output=True, text=True)
    assert done.stderr == "hibernal: set HIBERNAL_API_KEY to a key of http://203.0.113.10\n"


def test_flags_win_over_variables_and_both_over_the_file(
    server: Server, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    settings = 'default_cpus = 1\r\ndefault-memory = "100MiB"\r\ndefault_disk = "1GiB"\r\n'
    (tmp_path / "settings.toml").write_bytes(settings.encode("utf-8-sig"))
    monkeypatch.setenv("HIBERNAL_DEFAULT_MEMORY", "200MiB")
    monkeypatch.setenv("HIBERNAL_DEFAULT_DISK", "2GiB")
    with server.running_with(f"--config={tmp_path}/settings.toml", "--default-disk=3GiB"):
        info = server.create().info()
        monkeypatch.undo()
    assert (info["cpus"], info["memory_bytes"], info["disk_bytes"]) == (1, 200 * MIB, 3 * GIB)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"sparse = 1", '"sparse" is no setting'),
        (b"default_memory = 512", "with a unit"),
        (b"spares = [1]", "single value"),
        (b"spares = 1\ncatalog = postgres://a:hunter2@b/c", "line 2"),
        ("spares = 1".encode("utf-16"), "UTF-8"),
    ],
)
def test_bad_settings_file_is_named_with_its_fault(tmp_path: Path, content: bytes, phrase: str) -> None:
    (file := tmp_path / "settings.toml").write_bytes(content)
    done = subprocess.run(
        [BINARY, "serve", "--config", file, "--data-dir", tmp_path], capture_output=True, text=True
    )
    assert done.returncode == 1 and str(file) in done.stderr and phrase in done.stderr
    assert "hunter2" not in done.stderr

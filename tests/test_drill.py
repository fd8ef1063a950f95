"""The drill passes on Hibernal, and fails on a server that breaks a promise."""

import json
import os
import shlex
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx
import pytest

from harness import BASE, BINARY, sh, until
from harness.hosts import Hosts
from harness.server import KEY, Box, Server
from harness.world import World

EVERY_STATE = "running,frozen,hibernated,stopped,archived,removed"


def drill(server: Server, *flags: str) -> tuple[int, dict[str, Any], str]:
    done = server.cli("drill", "--json", *flags, check=False)
    assert done.stdout, done.stderr
    return (
        done.returncode,
        {case["case"]: case for case in json.loads(done.stdout)["cases"]},
        done.stderr.decode(),
    )


@pytest.mark.long
@pytest.mark.timeout(600)
def test_drill_passes_fifty_of_fifty(server: Server) -> None:
    code, cases, said = drill(server, "--concurrency=8", "--disk-size=512KiB")
    assert code == 0 and "needs --crash-command" in said and "250 of 250" in said
    assert {name: case["passed"] for name, case in cases.items()} == dict.fromkeys(
        ["pause", "timeout", "reconnect", "killed", "receipt"], 50
    )
    for trial in cases["pause"]["trials"]:
        assert 0 < trial["api_reply_ms"] < trial["runtime_ready_ms"] < trial["task_complete_ms"]
    assert (cases["timeout"]["memory_kept"], cases["receipt"]["memory_kept"]) == (50, 0)
    assert server.list(state=EVERY_STATE) == []


def test_drill_passes_through_opensandboxs_api(server: Server) -> None:
    code, cases, said = drill(server, "--api=opensandbox", "--runs=2", "--disk-size=512KiB")
    assert code == 0 and "a timeout pauses" in said, said
    assert {name: (case["passed"], case["memory_kept"]) for name, case in cases.items()} == dict.fromkeys(
        ["pause", "reconnect", "killed"], (2, 2)
    ) | {"receipt": (2, 0)}
    assert server.list(state=EVERY_STATE) == []
    # Given a URL, it calls nothing but that API.
    assert drill(server, "--api=opensandbox", f"--url={server.url}/v1", "--runs=1", "--case=receipt")[0] == 0
    assert [it["state"] for it in server.list(state=EVERY_STATE)] == ["removed"]


@contextmanager
def serving(handler: type[BaseHTTPRequestHandler]) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as listener:
        World.serve(listener)
        try:
            yield f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()


@pytest.mark.long
def test_drill_passes_through_the_loss_of_the_host(hosts: Hosts) -> None:
    (host := hosts.empty()).cli("template", "import", "base", str(BASE))
    key = (host.directory / "master.key").read_text()

    class Crash(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            host.kill()
            host.wipe()
            host.variables["HIBERNAL_MASTER_KEY"] = key
            host.start()
            host.cli("recover")
            self.send_response_only(204)
            self.end_headers()

    with serving(Crash) as url:
        code, cases, _ = drill(
            host, "--case=host-loss", "--runs=6", "--concurrency=3", f"--crash-command=curl -f {url}"
        )
    case = cases["host_loss"]
    assert (code, case["passed"], case["outcome_unknown"], case["memory_kept"]) == (0, 6, 6, 0)


def faulty(server: Server, fault: str) -> type[BaseHTTPRequestHandler]:
    class Faulty(BaseHTTPRequestHandler):
        def relay(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            match fault, self.path.split("/")[-2:]:
                case "file", [id, "pause"]:
                    Box(server, id).out("rm ~/drill/work/src/untracked.txt")
                case "memory", [_, "pause"]:
                    body = b'{"memory": false}'
                case "effect", _:
                    body = body.replace(b"HIBERNAL_OP", b"IGNORED_KEY")
            headers = {
                name: value for name, value in self.headers.items() if name.lower() != "content-length"
            }
            request = httpx.stream(
                self.command, server.url + self.path, headers=headers, content=body, timeout=60
            )
            with suppress(OSError, httpx.TransportError), request as answer:
                self.send_response_only(answer.status_code)
                self.end_headers()
                for chunk in answer.iter_raw():
                    self.wfile.write(chunk)

        do_GET = do_POST = do_DELETE = relay

    return Faulty


@pytest.mark.parametrize(
    ("fault", "failing", "complaint"),
    [
        ("file", {"pause", "receipt"}, "files were lost or changed: ./src/untracked.txt"),
        ("memory", {"pause"}, "the token in memory was lost"),
        ("effect", {"reconnect", "killed", "receipt"}, "the effect happened 2 times"),
    ],
)
def test_drill_fails_against_a_faulty_server(
    server: Server, fault: str, failing: set[str], complaint: str
) -> None:
    with serving(faulty(server, fault)) as url:
        code, cases, said = drill(server, f"--url={url}", "--runs=2", "--case=pause,reconnect,killed,receipt")
    assert code == 1 and {name for name, case in cases.items() if case["failed"]} == failing
    assert all(complaint in failure for name in failing for failure in cases[name]["failures"]), cases
    assert complaint in said and server.list() == []


def test_drill_takes_another_providers_commands_and_the_users_own_work(
    server: Server, tmp_path: Path
) -> None:
    sh(f"cd {tmp_path}; mkdir 'a project'; cd 'a project'; echo mine >'my file'; ln -s nowhere link")
    cli = shlex.quote(str(BINARY))
    flags = {
        "create-command": f"{cli} create",
        "run-command": f'{cli} exec "$ID" ${{OP:+--op "$OP"}} -- sh -c "$(cat)"',
        "pause-command": f'{cli} pause "$ID" --to $([ $MEMORY = yes ] && echo hibernated || echo stopped)',
        "resume-command": f'{cli} resume "$ID"',
        "remove-command": f'{cli} rm --purge "$ID"',
        "fixture": tmp_path / "a project",
        "setup": "cp 'my file' built",
        "step": 'test "$(cat built) ${DRILL_CREDENTIAL%%-*}" = "mine it\'s"',
        "credential-command": 'echo "it\'s-$$-secret"',
    }
    options = [f"--{name}={value}" for name, value in flags.items()]
    code, cases, said = drill(server, "--runs=2", "--idle=100ms", *options)
    assert code == 0 and list(cases) == ["pause", "reconnect", "killed", "receipt"], said
    options[-3] = "--setup=echo $DRILL_CREDENTIAL >.netrc"
    assert "the old credential is in ./work/.netrc" in drill(server, "--runs=1", "--case=pause", *options)[2]
    options[-3] = "--setup=echo broken >&2; false"
    assert "cannot set the sandbox up: it ended with code 1: broken" in drill(server, "--runs=1", *options)[2]
    assert server.list(state=EVERY_STATE) == []


def test_drill_fails_on_a_missed_budget(server: Server) -> None:
    done = server.cli(
        "drill", "--runs=2", "--case=pause", "--budget-ready=1us", "--budget-task=1h", check=False
    )
    assert done.returncode == 1 and b"2 of 2" in done.stdout and b"RUNTIME READY" in done.stdout
    assert b"getting ready took" in done.stderr and b"completing" not in done.stderr


def test_drill_that_is_interrupted_removes_what_it_made(server: Server, box: Box) -> None:
    env = os.environ | {"HIBERNAL_URL": server.url, "HIBERNAL_API_KEY": KEY}
    with subprocess.Popen([BINARY, "drill", "--idle=1h"], env=env, stdout=subprocess.DEVNULL) as running:
        until(lambda: len(server.list(state="frozen")) == 4)
        running.send_signal(signal.SIGINT)
    assert running.returncode == 1 and [it["id"] for it in server.list(state=EVERY_STATE)] == [box.id]


def test_cost_is_the_third_condition(server: Server, tmp_path: Path) -> None:
    (card := tmp_path / "card.toml").write_text(
        "cpu_core_second = 1\nmemory_gib_second = 2\nstorage_gib_month = 0"
    )
    flags = ["drill", "--runs=2", "--case=pause", "--disk-size=64KiB", "--idle=1s", f"--rates={card}"]
    report = json.loads(server.cli(*flags, "--json", "--budget-cost=10000").stdout)
    assert report["conditions"] == {"recovery": True, "speed": True, "cost": True}
    # 2 vCPUs and 1 GiB, for all but the pause.
    costs = [4 * (trial["lifetime_seconds"] - 1) for trial in report["cases"][0]["trials"]]
    assert report["cases"][0]["cost_per_successful_task"] == pytest.approx(sum(costs) / 2) and min(costs) > 0
    done = server.cli(*flags, "--budget-cost=0.001", check=False)
    assert done.returncode == 1 and b"Recovery passed, speed passed, cost failed" in done.stdout
    assert b"and the budget is 0.001" in done.stderr

"""The Python package, as installed from its wheel, and the examples."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import hibernal
import pytest

from harness import ROOT, sh, until
from harness.effects import Effects
from harness.hosts import Hosts
from harness.server import KEY, Box, Server


def test_package_is_the_wheels_and_is_typed() -> None:
    assert "site-packages" in hibernal.__file__
    assert os.path.exists(hibernal.__file__.replace("__init__.py", "py.typed"))


def test_agent_carries_on_after_the_loss_of_its_host(hosts: Hosts, effects: Effects) -> None:
    client = hibernal.Hibernal((host := hosts.first()).url, KEY)
    with ThreadPoolExecutor(4) as threads:
        assert len({sandbox.id for sandbox in threads.map(client.open, ["work"] * 4)}) == 1
    sandbox = client.open("work")
    assert sandbox.recovery() is None and sandbox.checkpoint("plan", accept=[1]) is None
    assert not sandbox.run(effects.command("first"), key="first").retried
    sandbox.put_checkpoint("plan", {"next": "größe"}, version=2)
    Box(host, sandbox.id).spawn("sleep 1000", env={"HIBERNAL_OP": "a/b?c."})
    Box(host, sandbox.id).call("GET", "commands")
    save = sandbox.save()

    sandbox = hibernal.Hibernal(hosts.replace(host).url, KEY).open("work")
    recovery = sandbox.recovery()
    assert recovery and (recovery.reason, recovery.save, recovery.memory_kept) == ("host_lost", save, False)
    assert recovery.commands == [["sh", "-c", "sleep 1000"]] and recovery.saved_at < recovery.at
    replay = sandbox.run(effects.command("first"), key="first")
    assert (replay.stdout, replay.retried, replay.rolled_back, effects.counts["first"]) == (
        "done\n",
        True,
        False,
        1,
    )
    assert sandbox.checkpoint("plan", accept=[1, 2]).value == {"next": "größe"}
    with pytest.raises(hibernal.UnknownVersion):
        sandbox.checkpoint("plan", accept=[1])
    with pytest.raises(hibernal.OutcomeUnknown):
        sandbox.run("sleep 1000", key="a/b?c.")
    sandbox.settle("a/b?c.", ran=True, code=9)
    with pytest.raises(hibernal.CommandFailed, match="code 9"):
        sandbox.run("sleep 1000", key="a/b?c.")
    with pytest.raises(hibernal.Conflict):
        sandbox.run("false", key="first")


def test_command_rides_out_a_restart_and_the_e2b_object_needs_no_variables(
    server: Server, effects: Effects, monkeypatch: pytest.MonkeyPatch
) -> None:
    sandbox = hibernal.Hibernal(server.url, KEY).open("work", wake_on_access=False)
    Box(server, sandbox.id).pause()
    effects.answering.clear()
    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(sandbox.run, ["curl", "-so", "/tmp/file", effects.url("job")], key="job")
        until(lambda: effects.counts["job"])
        server.restart()
        effects.answering.set()
    assert running.result().retried and effects.counts["job"] == 1
    for name in ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY"]:
        # Were the variable read, the call would fail here and go nowhere else.
        monkeypatch.setenv(name, "http://127.0.0.1:1")
    assert sandbox.e2b().files.read("/tmp/file") == "done\n"


def example(server: Server, path: str, *arguments: str) -> subprocess.Popen[str]:
    command = [sys.executable, str(ROOT / "examples" / path), *arguments]
    return subprocess.Popen(command, env=os.environ | server.env, stdout=subprocess.PIPE, text=True)


def test_coding_agent_that_is_killed_opens_one_pull_request(server: Server, effects: Effects) -> None:
    effects.answering.clear()
    with example(server, "coding_agent.py", "fix-add", effects.url("pulls")) as agent:
        until(lambda: effects.counts["pulls"] or agent.poll() is not None)
        agent.kill()
    server.restart()
    effects.answering.set()
    outputs = {
        example(server, "coding_agent.py", "fix-add", effects.url("pulls")).communicate()[0] for _ in range(2)
    }
    assert (
        len(outputs) == 1 and outputs.pop().endswith("pull-request: done\n") and effects.counts["pulls"] == 1
    )
    assert (
        Box(server, "fix-add").out("git -C /workspace/project log --format=%s") == "Make add add\nAdd maths"
    )


def test_langgraph_agent_waits_for_its_answer_through_a_reboot(
    server: Server, tmp_path: "os.PathLike[str]"
) -> None:
    def turn(*arguments: str) -> dict[str, object]:
        return dict(
            json.loads(example(server, "langgraph_agent/run.py", "writer", *arguments).communicate()[0])
        )

    # The tests have no way out, so the sandbox gets the packages that it would install.
    sh(f"tar -C {ROOT}/target/langgraph -cf {tmp_path}/packages.tar .")
    server.cli("import", f"{tmp_path}/packages.tar", "--name=writer", "--into=/workspace/agent/packages")
    assert turn("1") == {"question": "Publish draft 1?", "drafts": 1}
    server.reboot()
    assert turn("2", "no") == turn("2", "no") == {"question": "Publish draft 2?", "drafts": 2, "answer": "no"}
    assert turn("3", "yes")["question"] is None
    assert Box(server, "writer").read("/workspace/agent/published.md").count(b"\n") == 2

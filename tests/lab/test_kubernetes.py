"""The chart on a real Kubernetes, through its Service and the E2B SDK."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import Any

import pytest
from e2b import Sandbox
from e2b.api import client_sync

from harness import until
from harness.effects import Effects
from harness.release import Release
from harness.server import Box, Server
from harness.world import World

pytestmark = pytest.mark.timeout(900)

WRITER = "while :; do date +%s.%N >>clock; sleep 0.05; done"


@pytest.fixture(scope="module")
def installed(scratch: Path, world: World) -> Iterator[Release]:
    with ExitStack() as stack:
        yield Release(scratch, stack)


@pytest.fixture
def release(installed: Release) -> Iterator[Release]:
    installed.await_whole()
    drop_connections()
    yield installed
    installed.service.purge_all()
    lines = [line for pod in installed.pods() for line in installed.log(pod)]
    print(*(line for line in lines if line["level"] != "INFO"), sep="\n")
    assert [line for line in lines if line["level"] == "ERROR"] == []


def drop_connections() -> None:
    """The SDK keeps those to the Service, which may lead to or through a machine that has gone."""
    client_sync._transports.clear()
    client_sync._httpx_transports.clear()


def sdk(server: Server) -> dict[str, Any]:
    return {
        "api_url": server.url,
        "sandbox_url": server.url,
        "api_key": server.key,
        "domain": "sandboxes.test",
    }


def start_once(sandbox: Sandbox, script: str, key: str) -> str:
    return sandbox.commands.run(script, envs={"HIBERNAL_OP": key}).stdout


def last_tick(sandbox: Sandbox) -> float:
    return float(sandbox.files.read("clock").split()[-1])


class Work:
    """A writer, a keyed command that has ended, and one that has had its effect and has not."""

    def __init__(self, release: Release, effects: Effects) -> None:
        self.effects, sandbox = effects, Sandbox.create(timeout=900, **sdk(release.service))
        self.id = sandbox.sandbox_id
        self.done, self.open = f"curl -sS {effects.url('done')}", f"curl -sS {effects.url('open')}; sleep 999"
        start_once(sandbox, self.done, "done")
        sandbox.commands.run(self.open, envs={"HIBERNAL_OP": "open"}, background=True).disconnect()
        sandbox.commands.run(WRITER, background=True).disconnect()
        until(lambda: effects.counts["open"] and sandbox.files.exists("clock"))
        self.saved = last_tick(sandbox)
        Box(release.service, self.id).save()

    def require_each_ran_once(self, sandbox: Sandbox) -> None:
        assert start_once(sandbox, self.done, "done") == "done\n"
        with pytest.raises(Exception, match="outcome of operation .* is unknown"):
            start_once(sandbox, self.open, "open")
        assert self.effects.counts == {"done": 1, "open": 1}


def await_recovery(survivor: Server, id: str) -> Sandbox:
    until(lambda: any(it["id"] == id and it["generation"] == 2 for it in survivor.list()), 120)
    return Sandbox.connect(id, **sdk(survivor))


def test_drill_passes_through_the_service(release: Release) -> None:
    done = release.service.cli("drill", "--json", "--runs=4", "--disk-size=512KiB", check=False)
    cases = json.loads(done.stdout)["cases"]
    assert (done.returncode, [case["passed"] for case in cases]) == (0, [4] * 5), done.stderr


def test_accounts_may_do_only_what_they_need(release: Release) -> None:
    def granted(account: str) -> set[str]:
        lines = release.lab.kubectl(
            "auth", "can-i", "--list", f"--as=system:serviceaccount:default:{account}"
        )
        return {" ".join(line.replace("[]", "").split()) for line in lines.splitlines()}

    anybodys = granted("default")
    assert granted("hibernal-node") - anybodys == {
        "leases.coordination.k8s.io [get list create update delete]"
    }
    assert granted("hibernal-controller") - anybodys == {
        "sandboxes.hibernal.dev [list watch patch]",
        "sandboxes.hibernal.dev/status [patch]",
    }
    hosts = [rule["host"] for rule in release.lab.get("ingress", "hibernal")["spec"]["rules"]]
    assert hosts == [release.service.call("GET", "status")["domain"], "*.sandboxes.test"]
    assert release.lab.get("secret", "hibernal-master")["immutable"]
    assert (
        release.service.create()
        .call("POST", "ports/80/links", json={"expires_after_seconds": 9})["url"]
        .startswith("https://80-")
    )
    assert until(lambda: release.lab.get("pdb", "hibernal")["status"]["disruptionsAllowed"]) == 1


def test_resource_makes_changes_and_removes_its_sandbox(release: Release) -> None:
    lab, service = release.lab, release.service

    def apply(name: str = "task", **spec: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        lab.apply(
            {
                "apiVersion": "hibernal.dev/v1alpha1",
                "kind": "Sandbox",
                "metadata": {"name": name},
                "spec": spec,
            }
        )

        def observed() -> tuple[dict[str, Any], dict[str, Any]] | None:
            found = lab.get("sandbox", name)
            ready = next(iter(found.get("status", {}).get("conditions", [])), {})
            return (
                (found["status"], ready)
                if ready.get("observedGeneration") == found["metadata"]["generation"]
                else None
            )

        return until(observed)

    status, ready = apply(state="Running", memory="256Mi", env={"GIVEN": "yes"})
    assert (status["state"], ready["type"], ready["status"]) == ("Running", "Ready", "True")
    assert (box := Box(service, "task")).out("echo $GIVEN | tee file") == "yes" and box.info()[
        "id"
    ] == status["id"]
    assert apply(state="Hibernated", memory="512Mi", env={"GIVEN": "yes"})[0]["state"] == "Hibernated"
    assert [box.info()[it] for it in ["state", "memory_bytes", "wake_on_access"]] == [
        "hibernated",
        512 << 20,
        False,
    ]
    assert lab.kubectl("get", "sandboxes", "--no-headers").split()[:4] == [
        "task",
        "Hibernated",
        "True",
        status["id"],
    ]
    apply(env={"GIVEN": "yes"})
    assert box.out("cat file") == "yes"
    with pytest.raises(RuntimeError, match="counts only when the sandbox is made"):
        apply(template="other", env={"GIVEN": "yes"})

    # A sandbox that it has not made is not its own, whatever the name.
    taken = service.create(name="taken")
    assert apply("taken")[1]["reason"] == "AlreadyExists"
    assert "memory" in apply("unfit", memory="much")[1]["message"]
    lab.kubectl("delete", "sandboxes", "--all")
    assert (box.state()[0], taken.state()[0]) == ("removed", "running")


def test_rolling_upgrade_keeps_a_token_in_memory_and_a_keyed_command_running(
    release: Release, effects: Effects
) -> None:
    sandbox, token = Sandbox.create(timeout=900, **sdk(release.service)), os.urandom(8).hex()
    script = f'curl -sS {effects.url("upgrade")}; read token; touch held; read line; echo "$token $line"'
    held = sandbox.commands.run(script, envs={"HIBERNAL_OP": "key"}, background=True, stdin=True)
    held.disconnect()
    sandbox.commands.send_stdin(held.pid, token + "\n")
    until(lambda: sandbox.files.exists("held"))
    pods = {pod["metadata"]["uid"] for pod in release.pods().values()}

    release.values["settings"]["default-idle"] = "1h"
    release.helm("upgrade")
    release.lab.kubectl("rollout", "status", "statefulset/hibernal", "--timeout=10m")
    assert not pods & {pod["metadata"]["uid"] for pod in release.pods().values()}

    sandbox.commands.send_stdin(held.pid, "survived\n")
    assert start_once(sandbox, script, "key") == f"done\n{token} survived\n"
    info = Box(release.service, sandbox.sandbox_id).info()
    assert (effects.counts, info["boots"], info["recovery"]) == ({"upgrade": 1}, 1, None) and info[
        "generation"
    ] > 1


def test_machine_that_is_cut_off_and_healed_never_runs_beside_the_new_copy(
    release: Release, effects: Effects
) -> None:
    work = Work(release, effects)
    machine, survivor = release.sides(Box(release.service, work.id))
    machine.cut()
    sandbox = await_recovery(survivor, work.id)
    work.require_each_ran_once(sandbox)
    sandbox.files.write("new", "copy")
    report = Box(survivor, work.id).info()["recovery"]

    machine.cut(False)
    release.await_whole()
    (kept,) = survivor.call("GET", "snapshots")["snapshots"]
    stopped_at = last_tick(Sandbox.create(kept["id"], **sdk(survivor)))
    assert last_tick(sandbox) + 5 < stopped_at < datetime.fromisoformat(report["at"]).timestamp() - 3
    for pod in release.pods():
        through = Sandbox.connect(work.id, **sdk(release.client_of(pod)))
        assert through.files.read("new") == "copy"
        work.require_each_ran_once(through)


def test_machine_that_dies_with_its_volume_under_a_writer_loses_at_most_the_bound(
    release: Release, effects: Effects
) -> None:
    work = Work(release, effects)
    machine, survivor = release.sides(box := Box(release.service, work.id))
    until(lambda: float(box.out("tail -n 1 clock")) > work.saved + 6)
    lag, died_at = box.info()["save_lag_seconds"], time.time()
    machine.kill()
    machine.lose_volume()

    sandbox = await_recovery(survivor, work.id)
    assert died_at - max(5, lag + 1) < last_tick(sandbox) < died_at + 1
    report = Box(survivor, work.id).info()["recovery"]
    assert (
        report["reason"],
        json.loads(sandbox.files.read("/dev/.hibernal/status.json"))["recovery"]["reason"],
    ) == ("host_lost",) * 2
    work.require_each_ran_once(sandbox)

    # Its pod comes back as a new node.
    machine.start()
    release.await_whole()
    drop_connections()
    assert Sandbox.connect(work.id, **sdk(release.service)).files.exists("clock")

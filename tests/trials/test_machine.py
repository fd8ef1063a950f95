"""The package under systemd on a stock kernel, with the pool on a block device and in a loop file."""

import os
import random
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import httpx
import pytest

from harness import ROOT, until
from harness.hosts import survey
from harness.job import main_job
from harness.machine import OUTSIDE, Machine
from harness.server import Box, Refused
from harness.world import Files, Web, World

pytestmark = pytest.mark.timeout(3600)
CUTS = int(os.environ.get("CUTS", "8"))
OPERATIONS = (ROOT / "tests/file_operations.py").read_text()


@pytest.fixture(scope="module", params=["device", "loop"])
def machine(request: pytest.FixtureRequest, scratch: Path, small_root: Path) -> Iterator[Machine]:
    machine = Machine(Path(tempfile.mkdtemp(dir=scratch)), has_device=request.param == "device")
    try:
        machine.power_on()
        machine.install(small_root)
        assert ("/dev/vdb" in machine.call("GET", "status")["pool"]) == machine.has_device
        yield machine
    finally:
        machine.close()
        shutil.rmtree(machine.directory)


@pytest.fixture(autouse=True)
def left_clean(machine: Machine) -> Iterator[None]:
    yield
    machine.purge_all()
    assert machine.complaints() == []


def test_restart_upgrade_and_crash_harm_no_sandbox(machine: Machine) -> None:
    box = machine.create(cpus=1)

    def outage() -> None:
        machine.shell("systemctl restart hibernal; systemctl daemon-reload; dpkg --install /hibernal.deb")
        # The starts after this crash fail, more often than systemd would put up with by default.
        machine.shell("mv /etc/hibernal /away; systemctl kill --kill-whom=main --signal=KILL hibernal")
        until(lambda: int(machine.shell("systemctl show --value --property=NRestarts hibernal")) > 6, 120)
        machine.shell("mv /away /etc/hibernal")
        until(lambda: machine.journal().count("listening on") == 4, 300)

    main_job(machine, outage)
    assert [it for it in box.events() if "saves" not in it] == ["created"] and box.out("nproc") == "1"
    files = machine.shell("dpkg --listfiles hibernal; /usr/lib/hibernal/criu --version; hibernal ls")
    for part in [
        "hibernal-serve.1.gz",
        "completions/hibernal",
        "criu.COPYING",
        "criu.tar.xz",
        "Version: 4",
        box.id,
    ]:
        assert part in files


def test_shutdown_hibernates_and_those_that_ran_run_again(machine: Machine) -> None:
    running, frozen = machine.create(), machine.create()
    for box in [running, frozen]:
        box.out("echo memory >/dev/shm/token")
    frozen.pause()
    main_job(machine, lambda: (machine.shut_down(), machine.boot()))
    until(lambda: running.id in [it["id"] for it in machine.list(state="running")], 300)
    assert frozen.state()[0] == "hibernated"
    assert [box.out("cat /dev/shm/token") for box in [running, frozen]] == ["memory"] * 2


def test_random_file_operations_come_back_from_the_store(machine: Machine) -> None:
    box = machine.create()
    for round in range(3):
        box.out(f'python -S -c "$CODE" 1.0.{round} 50', env={"CODE": OPERATIONS})
        box.save()
    before = survey(box)
    box.out("echo memory >/dev/shm/token")
    box.pause("archived")
    # CRIU makes a directory there for a moment.
    ignored = {"b'/tmp'": None}
    assert survey(box) | ignored == before | ignored and box.out("cat /dev/shm/token") == "memory"
    last = box.history()[0]
    box.out("echo unasked >/file")
    until(lambda: box.history()[0] != last and box.info()["save_lag_seconds"] == 0, 300)
    assert machine.create(template=f"{box.id}@now").read("/file") == b"unasked\n"


def test_egress_rules_hold_and_ports_answer(machine: Machine, tmp_path: Path) -> None:
    (tmp_path / "hello").write_text("outside")
    with Web(("127.0.0.1", 0), partial(Files, directory=str(tmp_path))) as site:
        World.serve(site)
        box, fetch = machine.create(), f"wget -qO- http://{OUTSIDE}:{site.server_address[1]}/hello"
        assert box.out(fetch) == "outside"
        box.call("PATCH", "network", json={"deny": ["*"]})
        assert box.run(fetch).code == 1
        machine.shell("systemctl restart hibernal")
        assert box.run(fetch).code == 1
        box.call("PATCH", "network", json={"allow": [OUTSIDE]})
        assert box.out(fetch) == "outside"
        site.shutdown()
    assert b"refused" in box.run("wget -qO- http://203.0.113.15:8700/health").stderr
    box.out("echo inside >/workspace/index.html; httpd -p 127.0.0.1:8000 -h /workspace")
    assert machine.http.get(f"/api/sandboxes/{box.id}/proxy/8000/").text == "inside\n"


class Player:
    """Knows what its sandboxes may hold. A request that got no answer may have been carried out."""

    def __init__(self, machine: Machine, seed: int) -> None:
        self.machine, self.dice, self.steps = machine, random.Random(seed), 0
        #: None stands for having been removed.
        self.values: dict[str, set[str | None]] = {}
        self.snapshots: dict[str, str | None] = {}
        self.hibernated: set[str] = set()

    def play(self) -> None:
        with suppress(httpx.TransportError, ValueError):
            for _ in range(10_000):
                self.step()
                self.steps += 1

    def step(self) -> None:
        present = sorted(id for id, values in self.values.items() if None not in values)
        if len(present) < 2:
            self.values[self.machine.create().id] = {""}
            return
        box = Box(self.machine, self.dice.choice(present))
        (value,), allowed = self.values[box.id], self.values[box.id]
        self.hibernated.discard(box.id)
        kinds = "write write flush frozen hibernated stopped archived snapshot fork rollback remove"
        match self.dice.choice(kinds.split()):
            case "write" | "flush" as kind:
                allowed.add(value := f"{self.dice.getrandbits(32):010}")
                box.out(f"echo {value} | dd of=/value conv=notrunc{',fsync' * (kind == 'write')}")
                if kind == "flush":
                    box.call("POST", "flush")
            case "hibernated":
                box.out("touch /dev/shm/token")
                box.pause("hibernated")
                self.hibernated.add(box.id)
            case "frozen" | "stopped" | "archived" as depth:
                box.pause(depth)
            case "snapshot":
                self.snapshots[box.snapshot()] = value
            case "fork" if len(present) < 3:
                self.values[box.fork()[0].id] = {value}
            case "rollback" if self.snapshots:
                point = self.dice.choice(sorted(self.snapshots))
                allowed.add(value := self.snapshots[point])
                box.roll_back(point)
            case "remove":
                allowed.add(value := None)
                box.remove()
        self.values[box.id] = {value}

    def check(self) -> None:
        for id, allowed in self.values.items():
            box = Box(self.machine, id)
            found = None if box.state()[0] == "removed" else read(box)
            assert found in allowed, box.events()
            self.values[id] = {found}
            if id in self.hibernated:
                box.out("test -e /dev/shm/token")
        self.hibernated.clear()
        for point, value in list(self.snapshots.items())[-2:]:
            assert read(copy := self.machine.create(template=point)) == value
            copy.remove(purge=True)
        assert set(self.snapshots) <= {
            it["id"] for it in self.machine.call("GET", "snapshots?limit=1000")["snapshots"]
        }


def read(box: Box) -> str:
    return box.out("cat /value 2>/dev/null || true")


def append(box: Box) -> int:
    """Returns how many lines the log had when an fsync last returned."""
    script = """import os
log = open("/log", "a+"); log.seek(0); count = len(log.readlines())
for count in range(count + 1, count + 100000):
    log.write(f"{count:0511}\\n"); log.flush(); os.fsync(log); print(count, flush=True)"""
    text = "0\n"
    body = {"argv": ["python", "-S", "-c", script]}
    with (
        suppress(httpx.TransportError, ValueError, Refused),
        box.stream("POST", "commands", json=body) as lines,
    ):
        for line in lines:
            text += line.get("text", "") if line["type"] == "stdout" else ""
    return int(text.split("\n")[-2])


def test_power_cuts_lose_nothing_that_was_fsynced_or_acknowledged(machine: Machine) -> None:
    dice, writer, synced = random.Random(machine.has_device), machine.create(), 0
    players = [Player(machine, dice.getrandbits(32)) for _ in range(2)]
    writer.out("touch /log; sync")
    for cut in range(1, CUTS + 1):
        with ThreadPoolExecutor() as threads:
            appending, plays = threads.submit(append, writer), [threads.submit(it.play) for it in players]
            time.sleep(dice.uniform(2, 20))
            ended_early = [it for it in [appending, *plays] if it.done()]
            machine.kill()
        synced = max([synced, appending.result(), *(it.result() or 0 for it in plays)])
        assert ended_early == []
        machine.boot()

        lines = [int(line) for line in writer.read("/log").split()]
        assert lines == list(range(1, len(lines) + 1)) and len(lines) >= synced
        assert writer.info()["recovery"]["reason"] == "host_rebooted"
        for player in players:
            player.check()
        known = {writer.id}.union(*(player.values for player in players))
        for unanswered in (Box(machine, it["id"]) for it in machine.list() if it["id"] not in known):
            read(unanswered)
            unanswered.remove(purge=True)
        assert machine.complaints() == []
        steps = sum(player.steps for player in players)
        print(f"\n{cut} of {CUTS} power cuts survived, after {steps} operations and {synced} fsyncs", end="")
    assert synced > CUTS and all(player.steps > CUTS for player in players)
    assert b'"damaged": []' in machine.cli("verify", "--json").stdout


def test_tarball_installed_by_the_manual_takes_over_from_a_purged_package(machine: Machine) -> None:
    """It comes last, since the machine is left without the package."""
    (steps,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.DOTALL)
    main_job(machine, lambda: machine.shell(f"cd /; dpkg --purge hibernal; {steps.replace('sudo ', '')}"))
    assert "/usr/local/bin/hibernal" in machine.shell("systemctl show --property=ExecStart hibernal")

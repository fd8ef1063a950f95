"""200 sandboxes under random operations, kills of the server and faults of the store."""

import os
import random
import threading
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from harness import BASE, MIB, kernel, sh, until
from harness.hosts import Host, Hosts
from harness.model import KINDS, Player, persistently
from harness.server import Box

SECONDS = 60 * float(os.environ.get("SOAK_MINUTES", "20"))
PLAYERS, EACH, SNAPSHOTS = 8, 25, 3
# The last server has to live long enough to show a leak.
KILLING = 0.6
# The store's caches are bounded, and stay.
MEMORY_KEPT = 96 * MIB
# The listener, and what the test's own client and the store's keep open.
CONNECTIONS_KEPT = 30


def connections(host: Host) -> int:
    return int(sh(f"ss -Htnp state all | grep -c 'pid={host.process.pid},' || true"))


def holdings(host: Host) -> dict[str, object]:
    """Connections come and go with the pools that keep them, so they are counted apart."""
    descriptors = Counter[str]()
    for path in Path(f"/proc/{host.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            descriptors[str(path.readlink()).partition(":[")[0]] += 1
    descriptors["socket"] -= connections(host)
    return {
        "descriptors": {name: count for name, count in descriptors.items() if "catalog.db" not in name},
        "cgroups": len(kernel.cgroups(host.owner)),
        "links": kernel.router_links(host.directory),
        "subvolumes": [len(host.subvolumes(kind)) for kind in ["disks", "snapshots", "images"]],
        **{name: len(found) for name, found in kernel.inventory(host.directory).items()},
    }


def memory(host: Host) -> int:
    return 1024 * int(Path(f"/proc/{host.process.pid}/status").read_text().split("RssAnon:")[1].split()[0])


@pytest.mark.timeout(SECONDS + 1800)
def test_soak_matches_the_model_and_leaks_nothing(hosts: Hosts) -> None:
    hosts.root, hosts.flags = BASE, ("--hibernate-after=20s", "--gc-grace=2min", "--keep-saves=1min/all")
    host, dice, over = hosts.first(), random.Random(1), threading.Event()
    host.gateway.requests = deque(maxlen=1)
    Player(host, 0).step(["archived"])
    host.purge_all()
    until(lambda: holdings(host)["subvolumes"] == [0, 0, 0])
    host.settle()
    baseline, first_memory, counts = holdings(host), memory(host), Counter[str]()
    players = [Player(host, seed) for seed in range(1, PLAYERS + 1)]

    def play(player: Player) -> None:
        try:
            while not over.is_set():
                kinds = [*KINDS, "write", "wake", "save", "archived"]
                kinds.remove("fork" if len(player.values) > EACH else "remove")
                player.step(["fork"] if len(player.values) < EACH else kinds)
                counts["operations"] += 1
                for point in list(player.snapshots)[:-SNAPSHOTS]:
                    del player.snapshots[point]
                    persistently(lambda: host.http.delete(f"/api/snapshots/{point}"))  # noqa: B023
        finally:
            over.set()

    def fail(_: object) -> int | None:
        counts["failed requests"] += (fails := dice.random() < 0.3)
        return 503 if fails else None

    began = time.monotonic()
    with ThreadPoolExecutor(PLAYERS) as threads:
        plays = [threads.submit(play, player) for player in players]
        try:
            while not over.wait(dice.uniform(5, 25)) and (elapsed := time.monotonic() - began) < SECONDS:
                if elapsed < KILLING * SECONDS and counts["kills"] <= counts["store faults"]:
                    host.restart()
                    counts["kills"] += 1
                else:
                    counts["store faults"] += 1
                    with host.gateway.hooked(fail):
                        over.wait(dice.uniform(1, 5))
                sandboxes = sum(len(it.values) for it in players)
                print(f"{elapsed:.0f} s, {sandboxes} sandboxes, {memory(host) // MIB} MiB, {dict(counts)}")
        finally:
            over.set()
    assert [it.result() for it in plays] and counts["kills"] and counts["failed requests"]

    def check(player: Player) -> None:
        assert {id: player.read(Box(host, id)) for id in player.values} == player.values
        for point, value in player.snapshots.items():
            assert player.read(host.create(template=point)) == value

    def keeps_little() -> bool:
        return memory(host) < first_memory + MEMORY_KEPT and connections(host) <= CONNECTIONS_KEPT

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(check, players))
    assert sum(len(it.values) for it in players) >= PLAYERS * (EACH - 1)
    assert [found["recovery"] for found in host.list() if found["recovery"]] == []
    host.settle()
    assert host.report("verify")["damaged"] == []
    host.purge_all()
    host.settle()
    with suppress(TimeoutError):
        until(lambda: holdings(host) == baseline and keeps_little(), 180)
    print(f"The server's memory went from {first_memory / MIB:.0f} to {memory(host) / MIB:.0f} MiB")
    print(f"It has {connections(host)} TCP sockets")
    assert holdings(host) == baseline and keeps_little()

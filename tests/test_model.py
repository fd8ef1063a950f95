"""Random operations race each other and a server that keeps being killed, and are checked against a model."""

import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import httpx
import pytest

from harness import kernel, until
from harness.server import Box, Refused, Server

T = TypeVar("T")
# The value is kept on disk and in memory alike, so the two must always agree.
READ = "echo $(cat value) $(cat /dev/shm/value)"
LOST = (httpx.TransportError, ValueError)


def persistently(action: Callable[[], T]) -> T:
    """For what is safe to repeat."""
    for _ in range(2000):
        try:
            return action()
        except LOST:
            time.sleep(0.02)
        except Refused as refusal:
            if refusal.code != "interrupted":
                raise
    raise TimeoutError


class Player:
    """Owns some sandboxes and snapshots, and knows the value that each holds."""

    def __init__(self, server: Server, seed: int) -> None:
        self.server, self.dice = server, random.Random(seed)
        self.values: dict[str, str] = {}
        self.snapshots: dict[str, str] = {}
        self.write(server.create())

    def write(self, box: Box) -> None:
        value = str(self.dice.getrandbits(32))
        # A write whose answer was lost may still be running, and must not overtake a later one.
        persistently(lambda: box.out(f"flock . sh -c 'echo {value} | tee value >/dev/shm/value'"))
        self.values[box.id] = value

    def read(self, box: Box) -> str:
        on_disk, in_memory = persistently(lambda: box.out(f"flock . sh -c '{READ}'")).split()
        assert on_disk == in_memory
        return on_disk

    def step(self) -> None:
        box = Box(self.server, self.dice.choice(sorted(self.values)))
        match self.dice.choice(
            ["write", "frozen", "hibernated", "wake", "snapshot", "fork", "rollback", "remove"]
        ):
            case "write":
                self.write(box)
            case "frozen" | "hibernated" as depth:
                persistently(lambda: box.pause(depth))
            case "snapshot":
                self.snapshots[persistently(box.snapshot)] = self.values[box.id]
            case "fork":
                for fork in persistently(lambda: box.fork(count=2)):
                    self.values[fork.id] = self.values[box.id]
            case "rollback" if self.snapshots:
                point = self.dice.choice(sorted(self.snapshots))
                allowed = [self.snapshots[point]]
                try:
                    box.roll_back(point)
                except LOST:
                    allowed.append(self.values[box.id])
                self.values[box.id] = self.read(box)
                assert self.values[box.id] in allowed
            case "remove" if len(self.values) > 1:
                del self.values[box.id]
                with suppress(Refused):
                    persistently(box.remove)
                assert persistently(box.state)[0] == "removed"
            case _:
                assert self.read(box) == self.values[box.id]


@pytest.mark.parametrize("seed", [1, 2])
def test_no_race_or_crash_loses_a_file_or_memory(server: Server, seed: int) -> None:
    flags = ["--hibernate-after=0s", "--spares=0"]
    over = threading.Event()

    def play(player: Player) -> None:
        for _ in range(40):
            player.step()

    def meddle(dice: random.Random) -> None:
        """Pauses and wakes the players' sandboxes behind their backs."""
        while not over.wait(dice.uniform(0, 0.2)):
            box = Box(server, dice.choice(sorted(dice.choice(players).values.copy())))
            with suppress(Refused, *LOST):
                dice.choice([box.pause, box.resume])()

    def crash(dice: random.Random) -> int:
        count = 0
        while not over.wait(dice.uniform(0.8, 2.5)):
            server.restart(*flags)
            count += 1
        return count

    with server.running_with(*flags), ThreadPoolExecutor(5) as threads:
        players = [Player(server, 10 * seed + number) for number in range(3)]
        meddling, crashes = (
            threads.submit(meddle, random.Random(seed)),
            threads.submit(crash, random.Random(seed)),
        )
        try:
            list(threads.map(play, players))
        finally:
            over.set()
        assert meddling.result() is None and crashes.result() > 0

        for player in players:
            assert {id: player.read(Box(server, id)) for id in player.values} == player.values
            for point, value in player.snapshots.items():
                assert player.read(server.create(template=point)) == value
        assert [found["recovery"] for found in server.list() if found["recovery"]] == []
        server.purge_all()
        until(lambda: not any(map(server.subvolumes, ["disks", "snapshots", "images"])))
        assert kernel.sandboxes(server.owner) == set()

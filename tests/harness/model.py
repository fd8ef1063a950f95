"""Random operations, and a model of what they leave."""

import random
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import httpx

from .server import Box, Refused, Server

T = TypeVar("T")
# The value is kept on disk and in memory alike, so the two must always agree.
READ = "echo $(cat value) $(cat /dev/shm/value)"
LOST = (httpx.TransportError, ValueError)
PASSING = ["interrupted", "unavailable"]
KINDS = ["write", "frozen", "hibernated", "wake", "snapshot", "fork", "rollback", "remove"]


def persistently(action: Callable[[], T]) -> T:
    """For what is safe to repeat."""
    for _ in range(2000):
        try:
            return action()
        except LOST:
            time.sleep(0.02)
        except Refused as refusal:
            if refusal.code not in PASSING:
                raise
            time.sleep(0.02)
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

    def step(self, kinds: Sequence[str] = KINDS) -> None:
        box = Box(self.server, self.dice.choice(sorted(self.values)))
        match self.dice.choice(kinds):
            case "write":
                self.write(box)
            case "frozen" | "hibernated" | "archived" as depth:
                persistently(lambda: box.pause(depth))
            case "save":
                persistently(box.save)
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
                except Refused as refusal:
                    assert refusal.code in PASSING, refusal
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

"""Random operations race each other and a server that keeps being killed, and are checked against a model."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from harness import kernel, until
from harness.model import LOST, Player
from harness.server import Box, Refused, Server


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

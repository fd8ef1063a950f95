"""Takes samples in alternation, and prints them as rows of a table."""

import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

Trial = Callable[[], float]


@dataclass
class Samples:
    seconds: list[float] = field(default_factory=list)
    failures: int = 0

    @property
    def median(self) -> float:
        return statistics.median(self.seconds) if self.seconds else math.nan

    def __str__(self) -> str:
        p95 = sorted(self.seconds)[math.ceil(0.95 * len(self.seconds)) - 1] if self.seconds else math.nan
        return f"{1000 * self.median:.1f} / {1000 * p95:.1f}"


def rest() -> None:
    """Lets what a step set off in the background, such as a deletion, end before the next is timed."""
    time.sleep(0.15)


def alternate(trials: list[Trial], rounds: int) -> list[Samples]:
    """A first round warms caches and is not counted, unless it fails."""
    results = [Samples() for _ in trials]
    for round in range(rounds + 1):
        for trial, samples in zip(trials, results, strict=True):
            rest()
            try:
                samples.seconds += [trial()][:round]
            except Exception as error:
                samples.failures += 1
                print(f"failed: {error}", file=sys.stderr)
    return results


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|" + "---|" * len(cells))


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)

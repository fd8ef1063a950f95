"""Real servers and test hosts, for the tests and the benchmark."""

import itertools
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

ROOT = Path(__file__).resolve().parents[2]
BINARY = ROOT / "target" / os.environ.get("BUILD", "debug") / "hibernal"
BASE = ROOT / "target/base.tar"
MIB = 1 << 20
GIB = 1 << 30

T = TypeVar("T")
# Below the range from which the kernel picks, or any connection could take one while its server is down.
PORTS = itertools.cycle(range(20_000, 30_000))


def require_isolation() -> None:
    if not os.environ.get("ISOLATED"):
        raise SystemExit("This changes mounts and firewall rules; run it through scripts/isolated.sh.")


def sh(script: str) -> str:
    """Runs on the host."""
    return subprocess.run(["bash", "-euc", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def free_port() -> int:
    """A run has its network namespace to itself."""
    return next(PORTS)


def until(condition: Callable[[], T | None], seconds: float = 60) -> T:
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition.__qualname__} did not hold within {seconds} s")
        time.sleep(0.02)
    return value

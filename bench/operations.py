"""What a key adds to a command."""

import itertools
import json
from pathlib import Path
from time import perf_counter

from .lifecycle import ROUNDS
from .stores import site
from .subjects import Native, expect
from .timing import Trial, alternate, heading, row


def measure(scratch: Path) -> None:
    with site(scratch) as (_, host):
        native, keys = Native(host), itertools.count()

        def trial(id: str, keyed: bool) -> Trial:
            def run() -> float:
                env = {"HIBERNAL_OP": str(next(keys))} if keyed else {}
                body, began = {"argv": ["sh", "-c", "echo x >>/workspace/file"], "env": env}, perf_counter()
                last = native.http.open("POST", f"/api/sandboxes/{id}/commands", body).read().splitlines()[-1]
                took = perf_counter() - began
                expect(json.loads(last).get("code"), 0)
                return took

            return run

        plain, keyed = alternate([trial(native.create(), False), trial(native.create(), True)], ROUNDS)
        heading("ms to the exit, median / p95", "Hibernal", "Target", "Failures")
        row("a command that changes a small file", plain, "", plain.failures)
        row("the same with a key", keyed, 100, keyed.failures)

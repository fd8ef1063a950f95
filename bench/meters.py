"""Reports and the console's list, over many sandboxes. All but the first are copies of its rows."""

import json
import random
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from time import perf_counter
from typing import Any

from playwright.sync_api import Page

from harness.browser import chromium, sign_in
from harness.server import Server

from .subjects import Native, expect
from .timing import alternate, heading, row

METERS, PRESENT, READINGS = 100_000, 10_000, 5
HOUR_MS, NEVER = 3_600_000, 2**63 - 1
# It notes when the frame with the first row, or the form for a key, has been drawn.
STOPWATCH = """window.shown = new Promise((resolve) => {
    const drawn = () => requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
    const observer = new MutationObserver(() => document.querySelector("tbody tr, .sign-in") && drawn());
    observer.observe(document, { childList: true, subtree: true });
})"""


def rows(seed: dict[str, dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each meter has entries in the last 30 days, and most began before them."""
    now, dice, meter = int(1000 * time.time()), random.Random(1), seed["meters"]
    record, reading = json.loads(seed["sandboxes"]["record"]), json.loads(meter["reading"])
    for number in range(METERS):
        id, name, is_present = f"bench{number:016}", f"task-{number}", number < PRESENT
        metadata = {"project": f"project-{number % 100}"}
        hours = sorted([*dice.sample(range(700, 1440), READINGS - 1), dice.randrange(1, 700)], reverse=True)
        for step, at in enumerate(now - HOUR_MS * hour for hour in hours):
            totals = [total * (step + 1) * (1 + number % 97) for total in reading["totals"]]
            own = {"sandbox": id, "read_at": 1000 * at}
            own["reading"] = json.dumps(reading | {"at": at, "totals": totals}, separators=(",", ":"))
            yield "readings", seed["readings"] | own | {"hour": 1000 * (at - at % HOUR_MS)}
        labels = json.loads(meter["labels"]) | {"name": name, "state": "stopped" if is_present else "purged"}
        own |= {"began_at": 1000 * (now - HOUR_MS * hours[0]), "ended_at": NEVER if is_present else 1000 * at}
        yield "meters", meter | own | {"labels": json.dumps(labels), "metadata": json.dumps(metadata)}
        if is_present:
            text = json.dumps(record | {"id": id, "name": name, "metadata": metadata})
            yield "sandboxes", seed["sandboxes"] | {"id": id, "name": name, "record": text}
            yield "sandbox_metadata", {"sandbox": id, "key": "project", "value": metadata["project"]}


def fill(server: Server) -> None:
    box = server.create()
    box.out("head -c 10M /dev/zero >file", setup=True)
    box.pause("stopped")
    server.stop()
    with closing(sqlite3.connect(server.directory / "catalog.db")) as catalog, catalog:
        catalog.row_factory = sqlite3.Row
        tables = ["sandboxes", "meters", "readings"]
        seed = {table: dict(catalog.execute(f"SELECT * FROM {table}").fetchone()) for table in tables}
        for table, values in rows(seed):
            places = ", ".join("?" * len(values))
            catalog.execute(
                f"INSERT INTO {table} ({', '.join(values)}) VALUES ({places})", [*values.values()]
            )
    server.start()


def measure(server: Server) -> None:
    def command(*arguments: str) -> float:
        began = perf_counter()
        server.cli(*arguments)
        return perf_counter() - began

    def request(query: str) -> float:
        client, began = Native(server).http, perf_counter()
        expect(len(client.call("GET", f"/api/overview?limit=50&{query}")["sandboxes"]) > 0, True)
        return perf_counter() - began

    def load(page: Page) -> float:
        page.reload()
        return float(page.evaluate("window.shown")) / 1000

    fill(server)
    try:
        expect(server.call("GET", "usage?by=team")["total"]["usage"]["sandboxes"], METERS + 1)
        heading(f"ms, median / p95, for 30 days of {METERS:,} sandboxes", "Hibernal", "Target", "Failures")
        reports = ["usage", "usage --by=metadata:project", "usage --by=parent", "usage --json", "usage --csv"]
        for report in [*reports, "cost"]:
            (samples,) = alternate([partial(command, *report.split())], 5)
            row(f"`hibernal {report}`", samples, 2000, samples.failures)

        heading(f"ms, median / p95, with {PRESENT:,} sandboxes", "Hibernal", "Target", "Failures")
        with chromium() as browser:
            page, bare = browser.new_page(), browser.new_page()
            for it in [page, bare]:
                it.add_init_script(STOPWATCH)
            sign_in(page, server)
            bare.goto(f"{server.url}/console")
            trials = {
                "the list page in Chromium, from a reload to its rows being drawn": partial(load, page),
                "the same for the sign-in page, which has no data": partial(load, bare),
                "the list's request alone": partial(request, ""),
                "a search that has to look at every sandbox": partial(request, "search=task-1234"),
            }
            for name, samples in zip(trials, alternate([*trials.values()], 20), strict=True):
                row(name, samples, 200, samples.failures)
    finally:
        server.sql("DELETE FROM sandboxes WHERE id LIKE 'bench%'")

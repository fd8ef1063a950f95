"""Metrics and logs."""

import json
from collections.abc import Callable

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from harness import MIB, ROOT, until
from harness.hosts import Hosts
from harness.server import Refused, Server


def scrape(server: Server) -> dict[str, float]:
    """By name and the values of the labels."""
    families = text_string_to_metric_families(server.http.get("/metrics").raise_for_status().text)
    return {
        " ".join([it.name.removeprefix("hibernal_"), *it.labels.values()]): it.value
        for family in families
        for it in family.samples
    }


def test_metrics_follow_sandboxes_and_the_store(hosts: Hosts) -> None:
    host = hosts.first("--max-running=2")
    box, sleeper = (host.create(cpus=1, memory_bytes=100 * MIB, idle_seconds=0) for _ in range(2))
    with pytest.raises(Refused):
        host.create()
    sleeper.pause("stopped")
    sleeper.out("true")
    sleeper.pause()
    host.settle()
    expected = {
        **{f"sandboxes {state}": 1 for state in ["running", "frozen"]},
        **{"sandboxes stopped": 0, "max_running": 2, "refusals_total": 1},
        **{"granted_cpus": 1, "granted_memory_bytes": 200 * MIB},
        **{"create_seconds_count": 2, "wake_seconds_count stopped": 1},
        **{"changes_total created requested": 2, "changes_total booted accessed": 1},
        **{"catalog_up": 1, "store_up": 1, "save_lag_seconds": 0, "unsaved": 0},
    }
    found = until(lambda: now if not (now := scrape(host))["unsaved"] else None)
    assert {name: found.get(name) for name in expected} == expected
    assert 0 < found["pool_used_bytes"] < found["pool_room_bytes"]
    manual = (ROOT / "docs/monitoring.md").read_text()
    families = text_string_to_metric_families(host.http.get("/metrics").text)
    assert [it.name for it in families if it.name.removeprefix("hibernal_") not in manual] == []

    with host.gateway.hooked(lambda _: 403):
        box.write("/file", b"unsaved")
        until(
            lambda: (
                (now := scrape(host))["save_lag_seconds"] > 1 and (now["store_up"], now["unsaved"]) == (0, 1)
            )
        )
    until(lambda: (now := scrape(host))["store_up"] and not now["save_lag_seconds"])


def test_log_in_json_has_one_object_on_each_line(another_server: Callable[..., Server]) -> None:
    server = another_server("--log-format=json")
    (box := server.create()).pause()
    lines = [json.loads(line) for line in server.log.read_text().splitlines()]
    assert all({"timestamp", "level", "message"} <= set(line) for line in lines)
    told = [(it["message"], it.get("reason")) for it in lines if it.get("sandbox") == box.id]
    assert told == [("created", None), ("frozen", "requested")]

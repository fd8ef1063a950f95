"""The meters, against workloads whose times the test brackets with its own clock."""

import csv
import io
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from pytest import approx

from harness import GIB, MIB, kernel, until
from harness.hosts import Hosts
from harness.server import Box, Refused, Server
from harness.world import PUBLIC

# It holds 100 MiB while it uses that much CPU time.
BURN = """python -c '
import time
held = b"x" * (100 << 20)
while time.process_time() < {}: pass'"""
STATES = ["active", "waiting", "frozen", "asleep", "archived"]
# The meters count whole milliseconds.
TICK = 0.01


def usage(server: Server, box: Box) -> dict[str, float]:
    found = server.call("GET", "usage", params={"sandbox": box.id})["total"]["usage"]
    running = found["active_seconds"] + found["waiting_seconds"]
    return dict(found, running_seconds=running, life=sum(found[f"{state}_seconds"] for state in STATES))


def report(server: Server, *flags: str) -> dict[str | None, Any]:
    return {row["key"]: row for row in json.loads(server.cli("usage", "--json", *flags).stdout)["rows"]}


def timed(action: Callable[[], object]) -> tuple[float, float]:
    began = time.time()
    action()
    return began, time.time()


def between(start: tuple[float, float], end: tuple[float, float]) -> Any:
    """Equals any time that can have passed from within one action to within another."""
    least, most = end[0] - start[1], end[1] - start[0]
    return approx((least + most) / 2, abs=(most - least) / 2 + TICK)


def rates(server: Server, box: Box) -> dict[str, float]:
    """In MiB, for each meter of bytes over time."""
    before = usage(server, box)
    time.sleep(0.3)
    after = usage(server, box)
    seconds, names = after["life"] - before["life"], [it for it in after if it.endswith("_gib_seconds")]
    return {it.removesuffix("_gib_seconds"): 1024 * (after[it] - before[it]) / seconds for it in names}


def test_meters_match_a_known_workload_and_outlast_the_sandbox(hosts: Hosts) -> None:
    host, began = hosts.first(), time.time()
    box = host.create(cpus=2, memory_bytes=512 * MIB, disk_bytes=GIB)
    created = began, time.time()
    setup = timed(lambda: host.cli("exec", "--setup", "-n", box.id, "sleep", "1"))
    busy = timed(lambda: box.out(BURN.format(2)))
    time.sleep(3)
    frozen = timed(box.pause)
    time.sleep(1)
    asleep = timed(lambda: box.pause("hibernated"))
    time.sleep(1)
    archived = timed(lambda: box.pause("archived"))
    time.sleep(1)
    purged = timed(lambda: box.remove(purge=True))
    host.settle()

    found = usage(host, box)
    assert found["running_seconds"] == between(created, frozen)
    assert found["frozen_seconds"] == between(frozen, asleep)
    assert found["asleep_seconds"] == between(asleep, archived)
    assert found["archived_seconds"] == between(archived, purged)
    assert 1 - TICK <= found["setup_seconds"] <= setup[1] - setup[0]
    assert found["active_seconds"] >= 3 - TICK and found["waiting_seconds"] >= 2
    assert 2 <= found["cpu_used_seconds"] <= busy[1] - setup[0]
    assert found["cpu_requested_seconds"] == approx(2 * found["running_seconds"])
    assert found["memory_requested_gib_seconds"] == approx(found["running_seconds"] / 2, abs=TICK)
    assert found["disk_requested_gib_seconds"] == approx(found["life"], abs=TICK)
    assert (found["starts"], found["egress_bytes"] < 2000) == (1, True)

    host.sql("DELETE FROM sandboxes")
    host.restart()
    assert usage(host, box) == found
    (row,) = report(host).values()
    seconds, cost = {it: found[f"{it}_seconds"] for it in ["setup", "active", "waiting"]}, row["cost"]
    rate = 0.00003942 + 0.00000667 / 2
    assert (row["state"], cost["rebuilds"]) == ("purged", approx(seconds["setup"] * rate, rel=0.001))
    assert cost["active_compute"] == approx((seconds["active"] - seconds["setup"]) * rate, rel=0.001)
    assert cost["idle_time"] == approx(seconds["waiting"] * rate, rel=0.001)

    priced = host.report("cost", "--tasks=20")
    assert priced["measured"]["total"] == approx(cost["total"])
    measured = {"tasks": 20, "cpus": 2, "memory_bytes": 512 * MIB, "setup_seconds": seconds["setup"]}
    assert {name: priced["workload"][name] for name in measured} == approx(measured, rel=0.001)


def test_bytes_are_counted_where_they_lie_and_requests_as_the_store_sees_them(hosts: Hosts) -> None:
    host = hosts.first()
    box = host.create()
    box.out(f"head -c {8 * MIB} /dev/urandom >/a; head -c {24 * MIB} /dev/zero | tr '\\0' x >/b; sync")
    box.out(f"head -c {50 * MIB} /dev/zero >/dev/shm/held")
    box.save()
    host.cli("gc")
    expected = {"pool_logical": 32, "pool_physical": 32, "store_logical": 32, "store_physical": 8}
    expected |= {"memory_used": 50, "snapshot_logical": 0}
    assert {name: size for name, size in rates(host, box).items() if name in expected} == approx(
        expected, abs=3
    )

    # A copy has all of the files, and none of the blocks.
    box.pause("stopped")
    snapshot, (fork,) = box.snapshot(), box.fork()
    found = rates(host, fork)
    assert (found["pool_logical"], found["pool_physical"]) == approx((32, 0), abs=3)
    fork.remove(purge=True)
    found = rates(host, box)
    assert (found["snapshot_logical"], found["snapshot_physical"]) == approx((32, 0), abs=3)
    box.pause("archived")
    found = rates(host, box)
    assert (found["pool_logical"], found["snapshot_physical"], found["store_logical"]) == approx(
        (0, 32, 32), abs=3
    )
    host.call("DELETE", f"snapshots/{snapshot}")
    assert rates(host, box)["snapshot_physical"] == 0

    box.resume()
    box.save()
    host.settle()
    before, seen = usage(host, box), len(host.gateway.requests)
    box.write("/c", b"new")
    until(lambda: any(it.writes("/saves/") for it in list(host.gateway.requests)[seen:]))
    host.settle()
    puts = sum(it.method == "PUT" for it in list(host.gateway.requests)[seen:])
    until(lambda: usage(host, box)["store_writes"] - before["store_writes"] == puts)
    assert usage(host, box)["store_reads"] > before["store_reads"] > 0


def test_egress_counts_what_leaves_and_not_loopback(server: Server, box: Box) -> None:
    send = "import socket; [socket.socket(2, 2).sendto(b'x' * 1000, ('{}', 9)) for _ in range({})]"
    box.out(f'python3 -c "{send.format("127.0.0.1", 2000)}; {send.format(PUBLIC, 50)}"')
    assert 50_000 < usage(server, box)["egress_bytes"] < 55_000
    # The kernel's counters start again here.
    box.pause("stopped")
    box.out(f'python3 -c "{send.format(PUBLIC, 50)}"')
    assert 100_000 < usage(server, box)["egress_bytes"] < 110_000


def test_work_without_a_server_counts_once_and_a_reboot_ends_the_running_time(hosts: Hosts) -> None:
    host, began = hosts.first(), time.time()
    box = host.create()
    created = began, time.time()
    box.out(BURN.format(1))
    assert usage(host, box)["cpu_used_seconds"] >= 1
    command = box.spawn(BURN.format(2))
    host.kill()
    time.sleep(2)
    host.start()
    box.output(command, follow=True)
    seen = timed(lambda: usage(host, box))

    host.kill()
    killed = time.time()
    kernel.wipe(host.directory, host.owner)
    time.sleep(2)
    host.reboot()
    found: dict[str, float] = {}
    now = timed(lambda: found.update(usage(host, box)))
    assert 3 <= found["cpu_used_seconds"] < 3.9 and found["active_seconds"] >= 3 - TICK
    assert found["running_seconds"] == between(created, (seen[0], killed))
    assert (found["life"], found["starts"]) == (between(created, now), 1)


def test_meters_come_back_from_the_store_also_those_of_removed_sandboxes(hosts: Hosts) -> None:
    host = hosts.first("--usage-interval=300ms")
    kept, purged, ephemeral = host.create(), host.create(name="gone"), host.create(lifetime_seconds=600)
    for box in [purged, ephemeral]:
        box.out(BURN.format(0.5))
    purged.remove(purge=True)
    host.settle()
    before = report(host)
    until(lambda: host.sql("SELECT COUNT(*) FROM readings WHERE is_saved = 0") == [(0,)])

    # From here on only the sandbox's own saves carry its meter.
    host.flags = host.flags[:-1]
    host.restart()
    kept.out(BURN.format(1))
    usage(host, kept)
    kept.write("/file", b"saved")
    kept.save()
    last = usage(host, kept)
    host.kill()
    time.sleep(1)
    after = report(host := hosts.replace(host))

    assert after[purged.id] == before[purged.id] and after[purged.id]["name"] == "gone"
    assert (
        after[ephemeral.id]["state"] == "purged" and after[ephemeral.id]["usage"]["cpu_used_seconds"] >= 0.5
    )
    found = usage(host, kept)
    assert 1 <= found["cpu_used_seconds"] <= last["cpu_used_seconds"]
    assert 1 <= found["running_seconds"] <= last["running_seconds"]
    assert found["life"] > last["life"] + 1 and after[kept.id]["state"] == "archived"


def test_usage_is_grouped_and_a_team_sees_only_its_own(server: Server, team: Server, box: Box) -> None:
    name = team.call("GET", "status")["team"]
    other = team.with_key(team.call("POST", "keys", json={"name": "ci", "role": "member"})["key"])
    parent, loner = team.create(name="parent", metadata={"project": "a"}), other.create()
    worker = team.create(worker={"parent": parent.id}, metadata={"project": "a"})
    helper = other.create(worker={"parent": worker.id}, metadata={"project": "b"})
    team.purge_all()

    def counts(by: str) -> dict[str | None, int]:
        return {key: row["usage"]["sandboxes"] for key, row in report(team, f"--by={by}").items()}

    assert counts("sandbox") == {it.id: 1 for it in [parent, loner, worker, helper]}
    assert counts("parent") == {parent.id: 3, loner.id: 1}
    assert counts("metadata:project") == {"a": 2, "b": 1, None: 1}
    assert (counts("team"), counts("owner")["ci"]) == ({name: 4}, 2)
    each, (whole,) = report(team).values(), report(team, "--by=team").values()
    assert sum(row["cost"]["total"] for row in each) == approx(whole["cost"]["total"], abs=1e-9)
    assert {"default", name} <= set(report(server, "--by=team"))
    assert list(report(server, "--by=team", f"--team={name}")) == [name]
    assert report(team, "--month=2020-01") == {} and len(report(team, "--since=2 days ago", "--limit=3")) == 3
    for query in [{"team": "default"}, {"sandbox": box.id}]:
        for method, path, options in [("GET", "usage", {"params": query}), ("POST", "cost", {"json": query})]:
            with pytest.raises(Refused, match="not_found"):
                team.call(method, path, **options)

    for flag, complaint in [
        ("--by=colour", "'--by <GROUP>'"),
        ("--since=yesterday", "'--since <TIME>'"),
        ("--since=2026-03-01T10:00", "'--since <TIME>'"),
        ("--since=2999-01-01", "after its end"),
    ]:
        assert complaint in team.cli("usage", flag, check=False).stderr.decode()
    for body, complaint in [
        ({"workload": {"tasks": -1}}, "tasks is a number"),
        ({"workload": {"task": 1}}, "unknown field `task`"),
        ({"rates": [{"cpu_core_second": -1}]}, "cpu_core_second: a price cannot be negative"),
    ]:
        with pytest.raises(Refused, match=complaint):
            team.call("POST", "cost", json=body)


def test_metadata_stays_text_in_a_spreadsheet_and_a_terminal(team: Server) -> None:
    formulas = ["=1+1", " @SUM(A1)", "-2+3", "007", "\t+cmd"]
    others = ['a;=1,"b"\nc', "\x1b[2J\u202e", "naïve"]
    for value in formulas + others:
        team.create(metadata={"note": value}).remove(purge=True)
    text = team.cli("usage", "--by=metadata:note", "--csv").stdout.decode()
    # This reader takes whatever has no quotes for a number.
    rows = list(csv.DictReader(io.StringIO(text, newline=""), quoting=csv.QUOTE_NONNUMERIC))
    assert {row["key"] for row in rows} == {f"'{it}" for it in formulas} | set(others)
    same = report(team, "--by=metadata:note")["naïve"]
    (row,) = [row for row in rows if row["key"] == "naïve"]
    assert {name: row[name] for name in same["usage"]} == approx(same["usage"])
    assert (row["cost"], row["example_prices"]) == (approx(same["cost"]["total"]), "true")
    table = team.cli("usage", "--by=metadata:note").stdout.decode()
    assert "\\u{1b}[2J\\u{202e}" in table and len(table.splitlines()) == 3 + len(rows) + 1


def test_server_prices_by_its_own_card(another_server: Callable[..., Server], tmp_path: Path) -> None:
    prices = "cpu_core_second = 1\nmemory_gib_second = 0\nstorage_gib_month = 1\nstorage_basis = 'requested'"
    (card := tmp_path / "own.toml").write_text(f"currency = 'EUR'\n{prices}")
    server = another_server(f"--rates={card}")
    small, large, in_use = (server.create(cpus=1, disk_bytes=size * GIB) for size in [1, 3, 5])
    for box in [small, large]:
        box.pause("stopped")
    page = server.call("GET", "overview", params={"search": small.id})
    assert page["pricing"] == {"name": "own", "currency": "EUR", "example": False}
    assert server.cli("usage", "--csv").stdout.endswith(b',"false"\n')
    assert page["sandboxes"][0]["cost"] == approx(usage(server, small)["running_seconds"], abs=TICK)
    idle = server.call("POST", "cost")["idle"]
    assert [(it["id"], it["monthly_cost"]) for it in idle] == [(large.id, 3), (small.id, 1)]
    workload = {"disk_bytes": 7 * GIB, "workers": 2, "active_seconds": 10, "tasks": 1, "active_workspaces": 1}
    (priced,) = server.call("POST", "cost", json={"workload": workload})["priced"]
    assert (priced["workload"]["disk_used_bytes"], priced["ephemeral"]["active_compute"]) == (
        None,
        approx(30, rel=0.01),
    )
    assert page["counts"] == {"running": 1, "stopped": 2} and in_use.state()[0] == "running"

    # A short command is use, and a disk that is kept after its removal does not look larger for it.
    before = server.call("GET", "overview", params={"search": in_use.id})["sandboxes"][0]["active_at"]
    in_use.out("true")
    usage(server, in_use)
    assert server.call("GET", "overview", params={"search": in_use.id})["sandboxes"][0]["active_at"] != before
    small.remove()
    time.sleep(1)
    (priced,) = server.call("POST", "cost", json={"sandbox": small.id})["priced"]
    assert priced["workload"]["disk_bytes"] == approx(GIB, rel=0.01)

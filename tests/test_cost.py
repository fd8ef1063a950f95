"""The cost model, against arithmetic done here. None of it needs a server."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

import pytest
from pytest import approx

from harness import BINARY, ROOT

EXAMPLE = ROOT / "examples/rates.toml"
SIZE = "--cpus=2 --memory=4GiB"
# One core and 4 GiB, for a second.
RATE = 0.00003942 + 4 * 0.00000667
MONTH = 30.4 * 86400
PARTS = ["rebuilds", "active_compute", "retained_storage", "idle_time", "lifecycle", "platform", "operations"]


def run(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    env = os.environ | {"HIBERNAL_URL": "http://127.0.0.1:1", "HIBERNAL_API_KEY": "none"}
    return subprocess.run([BINARY, "cost", *arguments], env=env, capture_output=True, text=True)


def cost(flags: str, *more: str | Path, card: Path = EXAMPLE) -> Any:
    done = run("--json", "--rates", card, *flags.split(), *more)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def parts(way: dict[str, Any]) -> dict[str, float]:
    assert sum(line["cost"] for line in way["lines"]) == approx(way["total"])
    assert sum(way[part] for part in PARTS) == approx(way["total"])
    return {part: way[part] for part in PARTS if way[part]}


def card_with(directory: Path, *lines: str) -> Path:
    (card := directory / "card.toml").write_text(EXAMPLE.read_text() + "\n".join(lines))
    return card


def test_worked_example() -> None:
    flags = f"--tasks 20 --active 10m --setup 90s {SIZE} --disk 5GiB"
    found = cost(flags)
    assert (found["ephemeral"]["total"], found["persistent"]["total"]) == (0.91218, 1.249149)
    assert (found["setup_seconds_saved"], round(found["setup_cost_saved"], 4)) == (1710, 0.1130)
    assert (found["persistent"]["retained_storage"], found["break_even_tasks"]) == (0.45, 77)
    for tasks, pays in [(76, False), (77, True)]:
        at = cost(flags.replace("--tasks 20", f"--tasks {tasks}"))
        assert (at["persistent"]["total"] < at["ephemeral"]["total"]) == pays
    text = run("--rates", EXAMPLE, *flags.split()).stdout
    assert "20 tasks × 90 s × 0.0000661 a second" in text and "pays from 77 tasks" in text
    assert "saves 1710 s of set-up, worth 0.1130" in text and "0.4500 of storage" in text


def test_task_that_waits_two_days_for_a_person() -> None:
    found = cost(f"--tasks 1 --active 15m --idle 48h {SIZE} --disk 20GiB --keep 48h")
    assert parts(found["ephemeral"]) == approx({"active_compute": 900 * RATE, "idle_time": 48 * 3600 * RATE})
    kept = {"active_compute": 900 * RATE, "retained_storage": 20 * 0.09 * 2 / 30.4}
    assert parts(found["persistent"]) == approx(kept) and found["break_even_tasks"] == 1


def test_hundred_workspaces_of_which_five_are_active(tmp_path: Path) -> None:
    flags = f"--workspaces 100 --active-workspaces 5 --tasks 20 --active 10m --setup 90s {SIZE} --disk 10GiB"
    found = cost(flags, "--success-rate=80%")
    work, total = 100 * 600 * RATE, 100 * 600 * RATE + 5 * 90 * RATE + 90
    assert parts(found["ephemeral"]) == approx({"rebuilds": 100 * 90 * RATE, "active_compute": work})
    kept = found["persistent"]
    assert parts(kept) == approx({"rebuilds": 5 * 90 * RATE, "active_compute": work, "retained_storage": 90})
    assert (kept["per_task"], kept["per_successful_task"]) == approx((total / 100, total / 80))
    assert found["break_even_tasks"] == int(90 / (5 * 90 * RATE) + 1) + 1

    archived = cost(flags, "--archive", card=card_with(tmp_path, "archive_gib_month = 0.02"))
    assert archived["persistent"]["retained_storage"] == approx(5 * 10 * 0.09 + 100 * 10 * 0.02)


def test_hybrid_keeps_one_workspace_and_throws_its_workers_away(tmp_path: Path) -> None:
    card = card_with(tmp_path, "egress_gib = 0.05", "request = 0.00001", "fixed_month = 30")
    found = cost(
        f"--tasks 20 --active 10m --setup 90s {SIZE} --disk 5GiB --workers 4 --worker-active 2m"
        " --worker-setup 3s --reset 10s --export 512MiB --requests 100 --effort 2h --hourly-rate 50",
        card=card,
    )
    every = {"active_compute": 20 * (600 + 4 * 120) * RATE, "platform": 30}
    export, upkeep = 20 * 0.5 * 0.05, 20 * (10 * RATE + 100 * 0.00001)
    assert parts(found["ephemeral"]) == approx(every | {"rebuilds": 100 * 90 * RATE, "lifecycle": export})
    every |= {"operations": 100}
    own = {"rebuilds": 5 * 90 * RATE, "retained_storage": 5 * 0.45, "lifecycle": export + 5 * upkeep}
    assert parts(found["persistent"]) == approx(every | own)
    own = {"rebuilds": (90 + 80 * 3) * RATE, "retained_storage": 0.45, "lifecycle": export + upkeep}
    assert parts(found["hybrid"]) == approx(every | own)


def test_cards_compare_side_by_side_and_one_is_derived_from_a_machines_price(tmp_path: Path) -> None:
    machine = ["--monthly-price=120", "--cpus=16", "--memory=64GiB", "--disk=1TiB", "--utilization=50%"]
    (own := tmp_path / "own.toml").write_text(run("derive", *machine).stdout)
    # Half of the machine, all month, comes to its price.
    half = cost(f"--active {MONTH:.0f}s --cpus 8 --memory 32GiB --disk 512GiB", card=own)
    assert half["persistent"]["total"] == approx(120, rel=1e-5)

    actual = card_with(tmp_path, 'cpu_basis = "actual"', 'minimum_increment = "1min"')
    flags = f"--active 61s {SIZE} --cpus-used 0.5"
    first, second = cost(flags, "--rates", actual)
    assert first["ephemeral"]["total"] == approx(61 * RATE)
    assert second["ephemeral"]["total"] == approx(120 * (0.00003942 / 4 + 4 * 0.00000667))
    table = run("--rates", EXAMPLE, "--rates", own, *flags.split()).stdout.splitlines()
    assert ["Modal", "sandboxes", "Self-hosted"] in [line.split() for line in table]
    assert run("example").stdout == EXAMPLE.read_text()


def test_persistence_that_costs_more_for_each_task_pays_only_up_to_a_point() -> None:
    flags = f"--active 10m {SIZE} --disk 0GiB --reset 2m --ephemeral-effort 1h --hourly-rate 1"
    assert cost(flags)["pays_up_to_tasks"] == int(1 / (120 * RATE))
    assert "pays only up to 126 tasks" in run(*flags.split()).stdout


def test_amounts_are_read_as_people_type_them() -> None:
    found = cost("", "--active", "10 min", "--idle", "1.5h", "--disk", "5GB", "--memory", " 5 GiB")[
        "workload"
    ]
    assert (found["active_seconds"], found["idle_seconds"]) == (600, 5400)
    assert (found["disk_bytes"], found["memory_bytes"]) == (5e9, 5 << 30)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--disk 5", "'--disk <SIZE>': \"5\" is not a size with a unit"),
        ("--setup 90", "'--setup <DURATION>': \"90\" is not a duration with a unit"),
        ("--tasks -3", "'--tasks <COUNT>': it cannot be negative"),
        ("--setup -5s", "'--setup <DURATION>'"),
        ("--tasks nan", "'--tasks <COUNT>'"),
        ("--success-rate 80", "'--success-rate <PERCENT>': it is from 0% to 100%"),
        ("--effort 1h --hourly-rate -5", "'--hourly-rate <PRICE>': it cannot be negative"),
        ("--active-workspaces 2", "more active workspaces than workspaces"),
        ("--since 7d", "cannot be used with"),
        ("--rates /dev/zero", "larger than"),
        ("--rates /nowhere.toml", "cannot use the rate card /nowhere.toml"),
    ],
)
def test_bad_flag_is_named(flags: str, complaint: str) -> None:
    done = run("--active=1m", *flags.split())
    assert done.returncode != 0 and complaint in done.stderr and not done.stdout


def test_bad_card_is_named_with_its_line_and_a_cards_text_stays_text(tmp_path: Path) -> None:
    for line, complaint in [("egress_gib = -1", "cannot be negative"), ("egres = 1", "unknown key `egres`")]:
        said = run("--active=1m", "--rates", card_with(tmp_path, line)).stderr
        assert f"card.toml: line 10 ({line}): " in said and complaint in said
    (card := tmp_path / "odd.toml").write_text(EXAMPLE.read_text().replace("Modal", "\\u001b[2J"))
    for cards in [["--rates", str(card)], ["--rates", str(card)] * 2]:
        assert "\\u{1b}[2J" in (text := run("--active=1m", *cards).stdout) and "\x1b" not in text
    assert "describe it with --active" in run("--tasks=3").stderr

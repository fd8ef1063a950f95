"""Past saves as backups, and collecting what none of them needs."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from harness import MIB, until
from harness.hosts import Host, Hosts
from harness.server import Box, Refused

QUICK = ("--gc-grace=1s", "--keep-saves=off")


def write_and_save(box: Box, text: str) -> str:
    box.out(f"echo {text} >/file")
    return box.save()


def collect_all(host: Host) -> None:
    host.settle()
    until(lambda: host.report("gc")["condemned_bytes"] == 0)


def test_rollback_diff_and_new_sandboxes_take_a_save_or_a_time(hosts: Hosts) -> None:
    box = (host := hosts.first()).create(name="work", save_interval_seconds=3600)
    first = write_and_save(box, "one")
    between = datetime.now(UTC).isoformat()
    box.out("touch /added")
    second = write_and_save(box, "two")
    listed = [line.split()[0] for line in host.cli("history", "work").stdout.decode().splitlines()]
    assert listed.index(second) < listed.index(first) and listed[1:] == box.history()

    for point in [first, between]:
        changes = host.cli("diff", "work", point, second).stdout.decode().split()
        assert changes == ["added", "/added", "modified", "/file"]
        assert host.create(template=f"work@{point}").read("/file") == b"one\n"
    box.out("echo unsaved >/file")
    undo = box.roll_back(between)
    assert box.out("cat /file; ls /added || true") == "one"
    host.settle()
    box = hosts.replace(host).adopt(box)
    for point, text in [(second, b"two\n"), (undo, b"unsaved\n")]:
        assert box.read("/file") != text
        box.roll_back(point)
        assert box.read("/file") == text


@pytest.mark.parametrize(
    ("point", "complaint"),
    [
        ("g1-1700000000000", "no such save"),
        ("3 days ago", "no such save"),
        ("2026-03-01 14:30", "a time looks like"),
    ],
)
def test_point_that_is_not_in_the_history_is_refused(hosts: Hosts, point: str, complaint: str) -> None:
    write_and_save(box := hosts.first().create(), "mine")
    with pytest.raises(Refused, match=complaint):
        box.roll_back(point)
    assert box.state()[0] == "running" and box.read("/file") == b"mine\n"


def test_reset_and_purge_remove_the_history_and_a_removal_does_not(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    old = write_and_save(box, "secret")
    box.remove()
    host.settle()
    box.call("POST", "undelete")
    assert old in box.history()
    host.cli("reset", box.id)
    assert old not in box.history()
    # The intent outlasts a store that is down, and the server.
    with host.gateway.hooked(lambda _: 503):
        box.remove(purge=True)
        host.restart()
    until(lambda: hosts.bucket.objects("default/saves/sandbox") == {})
    assert hosts.replace(host).list() == []


def test_storage_does_not_grow_with_pause_cycles_and_returns_to_its_baseline(hosts: Hosts) -> None:
    def stored() -> int:
        return sum(hosts.bucket.objects("default/packs").values())

    host = hosts.first(*QUICK)
    baseline, box = stored(), host.create()
    box.out("head -c 3000000 /dev/urandom >/kept")
    for cycle in range(100):
        box.out("head -c 200000 /dev/urandom >/scratch")
        box.pause("hibernated" if cycle % 20 == 0 else "frozen")
        box.save()
    digest = box.out("md5sum /kept /scratch")
    (fork,) = box.fork(memory=False)
    box.remove(purge=True)
    collect_all(host)
    assert stored() < baseline + 5 * MIB

    fork = (host := hosts.replace(host, *QUICK)).adopt(fork)
    assert fork.out("md5sum /kept /scratch") == digest
    fork.remove(purge=True)
    host.settle()
    until(lambda: host.cli("gc") and stored() <= baseline)
    assert len(hosts.bucket.objects("default/saves")) == 1


def test_collection_runs_by_itself_beside_writers_and_takes_nothing_in_use(hosts: Hosts) -> None:
    host = hosts.first("--gc-grace=1s", "--keep-saves=2s/all")
    boxes, done = [host.create() for _ in range(2)], threading.Event()
    # Content comes back after it was dropped, so saves keep meeting blobs that are about to go.
    change = "seq $((N % 7))00000 $((N % 7))40000 >/cycle; head -c 9000 /dev/urandom >/workspace/$N"

    def write(box: Box) -> str:
        for number in range(10_000):
            box.out(change, env={"N": str(number)})
            with suppress(Refused):
                box.save()
            if done.is_set():
                break
        until(lambda: box.info()["save_lag_seconds"] == 0)
        return box.out("cat /cycle /workspace/* | md5sum")

    def has_deleted_moved_packs() -> bool:
        deletions = b"".join(request.body for request in host.gateway.requests if request.method == "POST")
        return len(hosts.bucket.objects("default/moves")) > 2 and deletions.count(b"packs/") > 100

    with ThreadPoolExecutor(2) as threads:
        writers = [threads.submit(write, box) for box in boxes]
        try:
            until(has_deleted_moved_packs)
        finally:
            done.set()
    host = hosts.replace(host)
    assert host.report("verify")["damaged"] == []
    for box, writer in zip(boxes, writers, strict=True):
        assert host.adopt(box).out("cat /cycle /workspace/* | md5sum") == writer.result()


@pytest.mark.parametrize("stalled_at", ["packs/", "saves/"])
def test_writer_stalled_across_two_collections_commits_nothing_that_is_gone(
    hosts: Hosts, stalled_at: str
) -> None:
    host = hosts.first(*QUICK)
    source, box = host.create(), host.create(save_interval_seconds=3600)
    source.out("head -c 3000000 /dev/urandom >/data")
    source.save()
    box.save()
    host.cli("gc")
    box.write("/data", data := source.read("/data"))
    with ThreadPoolExecutor(1) as threads:
        # The save takes the data from the pack of a sandbox that is then purged.
        with host.gateway.stalling(lambda request: request.writes(stalled_at)) as stalled:
            saving = threads.submit(box.save)
            until(lambda: stalled)
            source.remove(purge=True)
            until(lambda: not hosts.bucket.objects(f"default/saves/sandbox/{source.id}"))
            ends = datetime.now(UTC) + timedelta(seconds=3)
            until(lambda: host.cli("gc") and datetime.now(UTC) > ends)
        with suppress(Refused):
            saving.result()
    assert host.report("verify")["damaged"] == []
    box.save()
    collect_all(host)
    assert hosts.replace(host).adopt(box).read("/data") == data


def test_replaced_owner_that_is_stalled_across_two_collections_leaves_no_damage(hosts: Hosts) -> None:
    box = (old := hosts.first(*QUICK)).create()
    write_and_save(box, "saved")
    with old.gateway.stalling(lambda request: request.writes("saves/")) as stalled:
        box.out("head -c 3000000 /dev/urandom >/file")
        until(lambda: stalled)
        (new := hosts.empty(*QUICK)).cli("recover")
        collect_all(new)
    until(lambda: "superseded" in box.events())
    assert new.report("verify")["damaged"] == []
    assert hosts.replace(new).adopt(box).read("/file") == b"saved\n"


def test_root_that_cannot_be_read_stops_the_collection(hosts: Hosts) -> None:
    host = hosts.first("--keep-saves=off")
    box, gone = host.create(), host.create()
    write_and_save(box, "earlier")
    save = write_and_save(box, "mine")
    write_and_save(gone, "garbage")
    gone.remove(purge=True)
    host.settle()
    hosts.bucket.corrupt(commit := f"default/saves/sandbox/{box.id}/{save}")
    before = hosts.bucket.objects()
    assert f"nothing is collected while {commit}" in host.cli("gc", check=False).stderr.decode()
    assert hosts.bucket.objects() == before and commit in host.cli("status").stdout.decode()

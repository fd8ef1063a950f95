"""Sandboxes that live in the store alone."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import MIB, until
from harness.hosts import Host, Hosts, survey
from harness.interpreter import Python
from harness.server import Refused


def holds_nothing(host: Host) -> bool:
    return host.subvolumes("disks") == host.subvolumes("images") == []


def test_archived_sandbox_holds_no_disk_and_comes_back_with_its_processes(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    (python := Python(box))("x = 7")
    box.out("rm -r /play/a; echo mine >/file")
    before = survey(box, "/play", "/file")
    host.cli("pause", box.id, "--to=archived")
    assert box.state() == ("archived", "requested")
    until(lambda: holds_nothing(host))
    host.reboot()
    assert python("x") == 7 and survey(box, "/play", "/file") == before
    assert box.events()[-3:] == ["archived", "downloaded", "restored"]
    # Only what has changed since is uploaded.
    box.pause("stopped")
    host.settle()
    host.gateway.requests.clear()
    box.out("echo more >>/file")
    box.save()
    assert sum(len(request.body) for request in host.gateway.requests) < 100_000


def test_archived_sandbox_can_be_copied_compared_resized_and_removed(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    box.out("echo mine >/file")

    def archive() -> None:
        box.pause("stopped")
        box.pause("archived")

    archive()
    assert host.create(template=box.snapshot()).read("/file") == b"mine\n"
    archive()
    assert box.fork()[0].read("/file") == b"mine\n"
    archive()
    assert b"/file" in host.cli("diff", box.id).stdout
    archive()
    host.cli("resize", box.id, "--disk=64MiB")
    box.remove()
    box.call("POST", "undelete")
    assert box.read("/file") == b"mine\n" and b"quota" in box.run("cat /dev/urandom >/fill").stderr


def test_snapshot_of_an_archived_sandbox_outlives_a_purge_while_the_store_is_down(hosts: Hosts) -> None:
    box = (host := hosts.first("--gc-grace=1s")).create()
    box.out("echo mine >/file")
    box.pause("archived")
    with host.gateway.hooked(lambda request: 503 if request.writes("saves/snapshot") else None):
        box.snapshot(name="kept")
        box.remove(purge=True)
        until(lambda: "cannot save sandbox" in host.log.read_text())
    host.settle()
    until(lambda: host.report("gc")["condemned_bytes"] == 0)
    assert hosts.replace(host).create(template="kept").read("/file") == b"mine\n"


def test_callers_wait_for_one_download_which_shows_its_progress(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    digest = box.out("head -c 20000000 /dev/urandom | tee /data | md5sum")
    box.pause("stopped")
    box.pause("archived")
    with host.gateway.hooked(lambda _: 503), pytest.raises(Refused, match="unavailable") as refusal:
        box.resume()
    assert refusal.value.status == 503 and box.state()[0] == "archived"
    with ThreadPoolExecutor(3) as threads:
        with host.gateway.stalling(lambda request: "packs/" in request.key):
            callers = [threads.submit(box.out, "md5sum </data") for _ in range(3)]
            until(lambda: (box.info()["download"] or {}).get("total_bytes", 0) >= 20_000_000)
        assert [caller.result() for caller in callers] == [digest] * 3
    assert box.events().count("downloaded") == 1 and len(host.subvolumes("disks")) == 1


def test_disk_stays_if_its_save_does_not_read_back_and_the_next_save_is_whole(hosts: Hosts) -> None:
    box = hosts.first().create()
    digest = box.out("head -c 3000000 /dev/urandom | tee /data | md5sum")
    known = hosts.bucket.objects()
    box.pause("stopped")
    box.save()
    packs = hosts.bucket.objects("default/packs")
    hosts.bucket.corrupt(pack := max(packs.keys() - known, key=packs.__getitem__))
    with pytest.raises(Refused, match=f"stays in the pool: {pack}"):
        box.pause("archived")
    assert box.state()[0] == "stopped"
    box.pause("archived")
    assert box.out("md5sum </data") == digest


def test_wake_wins_over_an_archiving_that_is_under_way(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    box.out("echo one >/file")
    box.pause("stopped")
    with ThreadPoolExecutor(1) as threads:
        with host.gateway.stalling(lambda request: request.method == "GET") as stalled:
            archiving = threads.submit(box.pause, "archived")
            until(lambda: stalled)
            box.out("echo two >>/file")
            box.pause("stopped")
        with pytest.raises(Refused, match="woken or changed"):
            archiving.result()
    assert box.out("cat /file") == "one\ntwo"


def test_sandbox_that_sleeps_long_is_archived(hosts: Hosts) -> None:
    host = hosts.first("--archive-after=1s", "--hibernate-after=1s")
    sleeper, awake = host.create(), host.create()
    sleeper.out("echo mine >/file")
    sleeper.pause()
    until(lambda: sleeper.state() == ("archived", "asleep_long"))
    assert awake.state()[0] == "running" and sleeper.read("/file") == b"mine\n"


@pytest.mark.long
def test_filling_pool_archives_the_longest_sleeper_first(hosts: Hosts) -> None:
    host = hosts.first()
    oldest, newer, writer = (host.create() for _ in range(3))
    for box in [oldest, newer]:
        box.out(f"head -c {300 * MIB} /dev/zero >/data; sync")
        box.pause("stopped")
    while oldest.state()[0] != "archived":
        writer.out(f"head -c {100 * MIB} /dev/zero >>/data; sync; sleep 1")
    assert oldest.state() == ("archived", "pool_full") and newer.state()[0] == "stopped"
    writer.remove(purge=True)
    # The space comes back in the background, and until then there is no room for the download.
    until(lambda: host.http.post(f"/api/sandboxes/{oldest.id}/resume").is_success, 120)
    assert oldest.out("wc -c </data") == str(300 * MIB)


@pytest.mark.parametrize("step", ["archive.verified", "archive.recorded", "download.filled"])
def test_crash_while_archiving_or_fetching_loses_and_leaks_nothing(hosts: Hosts, step: str) -> None:
    box = (host := hosts.first()).create()
    (python := Python(box))("x = 7")
    box.out("echo mine >/file")
    host.restart(crash_at=step)
    host.cli("pause", box.id, "--to=archived", check=False)
    host.cli("resume", box.id, check=False)
    host.process.wait(60)
    host.start()
    assert python("x") == 7 and box.read("/file") == b"mine\n"
    until(lambda: (len(host.subvolumes("disks")), host.subvolumes("images")) == (1, []))

"""Recovery on another machine, and fencing the one that was replaced."""

import itertools
import shutil
import threading
from contextlib import suppress

import httpx
import pytest

from harness import kernel, sh, until
from harness.hosts import Host, Hosts
from harness.interpreter import Python
from harness.s3 import Request, signed
from harness.server import KEY, Box, Refused

WRITER = """import itertools, sqlite3
database = sqlite3.connect("/records.db", isolation_level=None)
database.execute("PRAGMA synchronous = OFF")
database.execute("CREATE TABLE IF NOT EXISTS records (number INTEGER PRIMARY KEY, filler)")
for number in itertools.count(database.execute("SELECT count(*) FROM records").fetchone()[0]):
    with open(f"/workspace/{number % 50}", "w") as file:
        file.write(str(number))
    database.execute("INSERT INTO records VALUES (?, randomblob(500))", (number,))
    print(number, flush=True)
    __import__("time").sleep(0.002)"""
CHECK = """import sqlite3
database = sqlite3.connect("/records.db")
count, last = database.execute("SELECT count(*), max(number) FROM records").fetchone()
assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)] and count == last + 1
assert open(f"/workspace/{last % 50}").read() == str(last)
print(last)"""


def token(box: Box) -> str:
    return str(box.server.http.get(f"/sandboxes/{box.id}").json()["envdAccessToken"])


def test_empty_machine_recovers_everything_from_the_store_alone(hosts: Hosts) -> None:
    old = hosts.first()
    sleeper, worker, removed = (
        old.create(name="sleeper", env={"SECRET": "hunter2"}),
        old.create(),
        old.create(),
    )
    (python := Python(sleeper))("heap = list(range(1000))")
    sleeper.snapshot(name="warm")
    sleeper.pause("hibernated")
    worker.spawn("echo ran >>/runs; exec sleep 1000")
    worker.call("PUT", "services/web", json={"argv": ["sleep", "2000"]})
    worker.out("until [ -e /runs ]; do sleep 0.01; done")
    removed.out("echo mine >/file")
    removed.remove()
    old.cli("template", "import", "second", str(hosts.root))
    last, tokens = worker.save(), token(sleeper)
    old.settle()
    assert b"hunter2" not in b"".join(map(hosts.bucket.read, hosts.bucket.objects("default/saves")))
    shutil.copy(old.directory / "master.key", key := hosts.scratch / "key")
    old.destroy()

    new = hosts.empty()
    report = new.report("recover", f"--master-key={key}")
    assert (len(report["sandboxes"]), report["snapshots"], report["templates"]) == (2, 1, 2)
    assert report["has_master_key"] and report["problems"] == []
    assert {box["state"] for box in new.list()} == {"archived"} and new.subvolumes("templates") == []

    sleeper, worker, removed = map(new.adopt, [sleeper, worker, removed])
    assert sleeper.info()["recovery"]["save"]["memory"] and token(sleeper) == tokens
    assert (
        python.within(sleeper)("sum(heap)") == 499500 and Box(new, "sleeper").out("echo $SECRET") == "hunter2"
    )
    assert python.within(new.create(template="warm"))("len(heap)") == 1000
    recovery = worker.info()["recovery"]
    assert (recovery["reason"], recovery["save"]["id"], recovery["save"]["memory"]) == (
        "host_lost",
        last,
        False,
    )
    assert sorted(command["argv"][-1][-4:] for command in recovery["save"]["commands"]) == ["1000", "2000"]
    assert "sleep 1000" in new.cli("info", worker.id).stdout.decode()
    until(lambda: "sleep 2000" in worker.out("ps"))
    assert worker.out("cat /runs; ps | grep -c 'sleep [1]000' || true") == "ran\n0"
    removed.call("POST", "undelete")
    assert removed.read("/file") == b"mine\n" and new.create(template="second").out("echo hi") == "hi"


def test_without_the_master_key_files_come_back_and_variables_wait_for_it(hosts: Hosts) -> None:
    box = (old := hosts.first()).create(env={"SECRET": "hunter2"})
    box.out("echo mine >/file")
    box.save()
    key, tokens = (old.directory / "master.key").read_text(), token(box)
    old.destroy()
    new = hosts.empty(HIBERNAL_API_KEY="e2b_" + "77" * 20)
    assert httpx.get(f"{new.url}/api/status", headers={"X-API-Key": KEY}).status_code == 401
    with pytest.raises(Refused, match="not the master key"):
        new.call("POST", "store/recover", json={"master_key": "v1:" + "00" * 32})
    assert b'"has_master_key":false' in new.http.post("/api/store/recover").content
    # A token belongs to the key that obtained it, so this uses the old server's.
    box = Box(new.with_key(KEY), box.id)
    assert box.out("cat /file; echo $SECRET") == "mine" and token(box) != tokens
    (new.directory / "master.key").write_text(key)
    new.restart()
    assert box.out("echo $SECRET") == "hunter2" and token(box) == tokens


def test_host_lost_at_any_store_operation_keeps_every_record_acknowledged_as_saved(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    acknowledged = 0

    def last_written(writer: str) -> int:
        return int(until(lambda: box.output(writer).stdout.split(b"\n")[:-1])[-1])

    # A save is three operations. The host dies just before each of two saves', and just after it.
    for fatal, lands in itertools.product(range(6), [False, True]):
        writer = box.spawn('python -S -c "$CODE"', env={"CODE": WRITER})
        acknowledged = last_written(writer)
        box.save()
        counter, done = itertools.count(), threading.Event()

        def hook(request: Request) -> int | None:
            if (number := next(counter)) == fatal:  # noqa: B023
                host.kill()  # noqa: B023
                if lands:  # noqa: B023
                    hosts.backend.answer(request)
                done.set()  # noqa: B023
            return 500 if number >= fatal else None  # noqa: B023

        host.gateway.hook = hook
        with suppress(httpx.TransportError):
            for _ in range(10):
                written = last_written(writer)
                box.save()
                acknowledged = written
        assert done.wait(60)
        box = (host := hosts.replace(host)).adopt(box)
        assert int(box.out('python -S -c "$CODE"', env={"CODE": CHECK})) >= acknowledged


def test_fresh_server_on_a_full_store_writes_nothing_and_a_rehearsal_fences_nobody(hosts: Hosts) -> None:
    box = (old := hosts.first()).create(name="work")
    box.out("echo one >/file")
    box.pause("hibernated")
    old.settle()
    before, new = hosts.bucket.objects(), hosts.empty("--gc-grace=1s")
    assert new.store()["standing"] == "foreign" and "another installation" in new.log.read_text()
    new.cli("template", "import", "base", str(hosts.root))
    (own := new.create(name="work")).out("echo own >/file")
    for command in [["save", own.id], ["gc"], ["verify", "--repair"]]:
        assert b"another installation" in new.cli(*command, check=False).stderr
    report = new.report("recover", "--rehearse")
    assert [(it["id"], it["save"]["memory"]) for it in report["sandboxes"]] == [(box.id, True)]
    assert hosts.bucket.objects() == before and not [it for it in new.gateway.requests if it.writes()]
    assert [it["id"] for it in new.list()] == [own.id]
    until(lambda: len(new.subvolumes("templates")) == 1)
    box.out("echo two >/file")
    box.save()

    # Taking over keeps the server's own sandbox, and saves that too.
    assert "has lost its name" in new.report("recover", "--prefetch", check=False)["problems"][0]
    assert new.adopt(box).state()[0] == "stopped" and new.adopt(box).read("/file") == b"two\n"
    new.settle()
    assert hosts.replace(new).adopt(own).read("/file") == b"own\n"


def test_old_host_that_returns_cannot_commit_stops_its_copy_and_keeps_its_unsaved_work(hosts: Hosts) -> None:
    old = hosts.first()
    box, untouched = old.create(), old.create()
    box.out("echo saved >/file")
    box.save()
    untouched.pause("stopped")
    old.settle()
    # Its commit is on the way while another server takes over, and lands afterwards.
    with old.gateway.stalling(lambda request: request.writes("saves/")) as stalled:
        box.out("echo unsaved >/file")
        until(lambda: stalled)
        (new := hosts.empty()).cli("recover")
    until(lambda: "superseded" in box.events())
    assert (
        stalled[0].key in hosts.bucket.objects()
        and stalled[0].key.split("/")[-1] not in new.adopt(box).history()
    )
    assert box.state() == ("stopped", "superseded") and kernel.processes(old.owner) == set()

    (snapshot,) = old.call("GET", "snapshots")["snapshots"]
    old.restart()
    assert old.store()["standing"] == "fenced" and snapshot["name"] in box.info()["recovery"]["detail"]
    for copy in [box, untouched]:
        with pytest.raises(Refused, match="another server has recovered"):
            copy.resume()
    assert old.create(template=snapshot["name"]).read("/file") == b"unsaved\n"
    untouched.remove(purge=True)

    # Not even a later recovery takes the late commit for history, or the purge for an intent.
    new = hosts.replace(new)
    assert new.adopt(box).read("/file") == b"saved\n" and new.adopt(untouched).out("echo here") == "here"
    new.adopt(box).out("echo newest >/file")
    new.adopt(box).save()
    old.cli("recover")
    assert box.read("/file") == b"newest\n" and untouched.out("echo here") == "here"
    assert old.call("GET", "snapshots")["snapshots"] == [snapshot]
    until(lambda: new.store()["standing"] == "fenced" and new.adopt(box).state()[0] == "stopped")


def test_old_host_learns_at_its_start_that_it_was_replaced(hosts: Hosts) -> None:
    box = (old := hosts.first()).create(save_interval_seconds=3600)
    box.save()
    box.out("echo unsaved >/file")
    old.kill()
    hosts.empty().cli("recover")
    old.gateway.requests.clear()
    old.reboot()
    with pytest.raises(Refused, match="another server has recovered"):
        box.resume()
    until(lambda: "superseded" in box.events())
    name = box.info()["recovery"]["detail"].split()[-1]
    assert old.create(template=name).read("/file") == b"unsaved\n"
    assert not [request for request in old.gateway.requests if request.writes()]


def test_recovery_works_from_a_plain_copy_of_the_bucket(hosts: Hosts) -> None:
    box = (old := hosts.first()).create()
    (python := Python(box))("x = 7")
    box.pause("hibernated")
    old.settle()
    for key in hosts.bucket.objects():
        (path := hosts.scratch / "copy" / key).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hosts.bucket.read(key))
    (new := hosts.empty(store=f"file://{hosts.scratch}/copy")).cli("recover")
    assert python.within(new.adopt(box))("x") == 7 and old.store()["standing"] == "owner"


def test_surviving_data_disk_works_on_a_replacement_machine_and_fences_a_twin(hosts: Hosts) -> None:
    box = (old := hosts.first()).create(save_interval_seconds=3600)
    box.save()
    box.out("echo unsaved >/file; sync")
    old.kill()
    kernel.wipe(old.directory, old.owner)
    hosts.all.append(new := Host(hosts.scratch / "moved", hosts.backend, f"--store={hosts.bucket.url}"))
    sh(f"cp -a --sparse=always {old.directory} {new.directory}")
    new.sql("UPDATE nodes SET boot_id = 'another machine'")
    new.start()
    assert new.store()["standing"] == "owner" and new.adopt(box).read("/file") == b"unsaved\n"
    new.adopt(box).save()
    old.start()
    assert old.store()["standing"] == "fenced"


def test_data_directory_from_a_backup_does_not_replace_newer_saves(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    box.out("echo old >/file")
    box.pause("stopped")
    host.settle()
    backup = hosts.scratch / "backup"
    sh(f"sync; mkdir {backup}; cd {host.directory}; cp -a --sparse=always catalog.db* pool.img {backup}")
    # A backup of the last few seconds passes for the present.
    box.out("sleep 6; echo new >/file")
    box.save()
    host.kill()
    kernel.wipe(host.directory, host.owner)
    sh(f"cd {host.directory}; rm catalog.db*; mv {backup}/* .")
    host.start()
    with suppress(Refused):
        box.out("echo more >>/file")
    until(lambda: "superseded" in box.events())
    assert "older than the store" in host.log.read_text()
    host.cli("recover")
    assert box.read("/file") == b"new\n"


def test_recover_on_the_owner_replaces_nothing_even_if_the_store_fails_it(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    (python := Python(box))("x = 7")
    box.save()
    with host.gateway.hooked(lambda request: 503 if request.method == "HEAD" else None):
        assert b"unavailable" in host.cli("recover", check=False).stderr
    assert host.report("recover")["sandboxes"] == [] and python("x") == 7


def test_work_that_went_to_the_wrong_store_is_kept_when_the_right_one_is_recovered(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    box.out("echo old >/file")
    box.save()
    right, host.flags = host.flags, (f"--store={hosts.bucket.url}-typo",)
    hosts.backend.answer(signed("PUT", f"/{hosts.bucket.name}-typo"))
    host.restart()
    box.out("echo new >/file")
    box.save()
    host.flags = right
    host.restart()
    host.cli("recover")
    assert box.read("/file") == b"old\n"
    kept = box.info()["recovery"]["detail"].split()[-1]
    assert host.create(template=kept).read("/file") == b"new\n"


def test_store_that_has_become_empty_is_not_taken_for_a_new_one(hosts: Hosts) -> None:
    box = (host := hosts.first(store=f"file://{hosts.scratch}/mounted")).create()
    host.kill()
    (hosts.scratch / "mounted").rename(hosts.scratch / "unmounted")
    host.start()
    assert "the store is empty" in host.store()["problem"] and box.out("echo works") == "works"
    (hosts.scratch / "unmounted").rename(hosts.scratch / "mounted")
    until(lambda: host.store()["standing"] == "owner")


def test_server_moves_to_a_new_store_with_all_that_it_has(hosts: Hosts) -> None:
    box = (old := hosts.first()).create()
    box.out("echo mine >/file")
    box.snapshot(name="kept")
    box.pause("stopped")
    old.settle()
    old.flags = (f"--store={hosts.bucket.url}/other",)
    old.restart()
    old.settle()
    new = hosts.replace(old, store=f"{hosts.bucket.url}/other")
    assert new.adopt(box).read("/file") == new.create(template="kept").read("/file") == b"mine\n"


@pytest.mark.parametrize("step", ["recover.claimed", "recover.adopted"])
def test_recovery_that_is_cut_short_can_be_run_again(hosts: Hosts, step: str) -> None:
    box = (old := hosts.first()).create()
    box.out("echo mine >/file")
    box.save()
    old.destroy()
    (new := hosts.empty()).restart(crash_at=step)
    assert new.cli("recover", check=False).returncode != 0
    new.restart()
    assert new.store()["standing"] == "foreign"
    new.cli("recover")
    assert new.adopt(box).read("/file") == b"mine\n" and new.report("recover")["sandboxes"] == []


def test_store_that_ignores_create_only_writes_is_not_used(hosts: Hosts) -> None:
    (host := hosts.empty()).kill()
    # Such a store says yes to a second write of one name.
    host.gateway.hook = lambda it: 200 if it.writes() and it.key in hosts.bucket.objects() else None
    host.start()
    assert host.store()["standing"] == "unknown" and "create-only" in host.store()["problem"]
    assert "_generations/2" not in hosts.bucket.objects()

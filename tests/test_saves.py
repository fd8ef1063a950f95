"""Continuous saves, their cost, and what happens while the store fails."""

import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from harness import MIB, until
from harness.hosts import Hosts, survey
from harness.server import Box, Refused, Server

OPERATIONS = Path(__file__).with_name("file_operations.py").read_text()
COUNTER = "i=0; while :; do i=$((i + 1)); echo $i >>/count; sleep 0.02; done"


def saved_by_itself(box: Box) -> None:
    until(lambda: (info := box.info())["saved_at"] and info["save_lag_seconds"] == 0)


@pytest.mark.parametrize(("seed", "store"), [(1, "s3"), (2, "file")])
def test_random_file_operations_come_back_identical_on_another_pool(
    hosts: Hosts, seed: int, store: str
) -> None:
    url = f"file://{hosts.scratch}/a%20store" if store == "file" else ""
    host = hosts.first(store=url)
    box = host.create()
    # From the second host on, the files have other inodes than the ones that were saved.
    for life in range(3):
        for round in range(8):
            box.out(f'python -S -c "$CODE" {seed}.{life}.{round} 50', env={"CODE": OPERATIONS})
            if round == 3:
                box.pause("stopped")
            elif round == 5:
                box = box.fork(memory=False)[0]
            box.save()
        before = survey(box)
        host = hosts.replace(host, store=url)
        assert survey(box := host.adopt(box)) == before
    assert host.report("verify")["damaged"] == []


def test_any_name_survives_a_save_and_a_recovery(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    names = ["文件", "two words", 'it\'s "x"', "100%", "a+b", "line\nbreak", "n" * 255]
    for name in names:
        box.write(f"/workspace/{name}", name.encode())
    box.out(r"cd /workspace; echo raw >$(printf 'not\377utf8'); ln -s /nowhere dangling")
    box.save()
    box = hosts.replace(host).adopt(box)
    assert [box.read(f"/workspace/{name}").decode() for name in names] == names
    assert box.out(r"cd /workspace; cat $(printf 'not\377utf8'); readlink dangling") == "raw\n/nowhere"


def test_every_kind_of_write_is_noticed_and_saved_unasked(hosts: Hosts) -> None:
    box = (host := hosts.first("--save-interval=500ms")).create()
    box.out("head -c 100000 /dev/zero >/file; sync")
    script = """import mmap, sys
file = open("/file", "r+b", buffering=0); mapped = mmap.mmap(file.fileno(), 0)
for line in sys.stdin: exec(line); print("done", flush=True)"""
    writer = box.spawn('python -S -c "$CODE"', env={"CODE": script}, stdin=True)
    # The second write to a mapped page faults only if a save has made the page read-only again.
    for count, write in enumerate(["mapped[0] = 65", "mapped[1] = 66", "file.seek(2); file.write(b'C')"], 1):
        saved_by_itself(box)
        box.call("POST", f"commands/{writer}/input", content=f"{write}\n".encode())
        until(lambda: box.output(writer).stdout.count(b"done") == count)  # noqa: B023
        saved_by_itself(box)
        assert host.create(template=f"{box.id}@now").out(f"head -c {count} /file") == "ABC"[:count]
    box.out("chmod 600 /file")
    saved_by_itself(box)
    assert hosts.replace(host).adopt(box).out("stat -c %a /file") == "600"


def test_every_save_is_one_point_in_time(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    script = """import os
for n in range(1, 10**9):
    for name in ("/first", "/second"):
        with open("/draft", "w") as draft: draft.write(f"{n} " * 2000)
        os.rename("/draft", name)"""
    box.spawn('python -S -c "$CODE"', env={"CODE": script})
    box.out("until [ -e /second ]; do sleep 0.01; done")
    saves = [box.save() for _ in range(8)]
    box.pause("stopped")
    for save in saves:
        copy = host.create(template=f"{box.id}@{save}")
        first, second = (copy.read(name).split() for name in ("/first", "/second"))
        assert first == first[:1] * 2000 and second == second[:1] * 2000
        assert int(first[0]) - int(second[0]) in (0, 1)


def test_idle_costs_no_request_and_a_small_change_three_small_ones(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    box.out("head -c 200000000 /dev/urandom >/big; mkdir /many; cd /many; seq 20000 | xargs touch")
    box.save()
    requests = host.gateway.requests
    requests.clear()
    # Reading, and commands that write nothing, are no reason for one either.
    box.out("md5sum /big; ls /many; sleep 0.1")
    box.save()
    requests.clear()
    time.sleep(5)
    assert requests == []

    patch = 'python -S -c \'f = open("/big", "r+b"); f.seek(123_456_789); f.write(b"x" * 4096)\''
    for change in [patch, "mv /many /moved", "touch /moved/new", "echo more >>/big"]:
        box.call("PATCH", "", json={"save_interval_seconds": 3600})
        box.save()
        requests.clear()
        box.out(change)
        box.save()
        assert [request.method for request in requests] == ["PUT", "PUT", "HEAD"]
        assert sum(len(request.body) for request in requests) < MIB


def test_command_whose_end_was_seen_is_not_saved_as_running(hosts: Hosts) -> None:
    box = (host := hosts.first()).create(save_interval_seconds=3600)
    box.save()
    for _ in range(20):
        box.out("seq 100000; touch /file")
        box.save()
    commits = [
        it.body for it in host.gateway.requests if it.method == "PUT" and "/saves/sandbox/" in it.target
    ]
    assert len(commits) >= 20 and [body for body in commits if b"seq 100000" in body] == []


def test_small_change_to_a_large_file_reads_little_of_it_even_after_a_recovery(hosts: Hosts) -> None:
    def read() -> int:
        return int(Path(f"/proc/{host.process.pid}/io").read_text().split()[1])

    box = (host := hosts.first()).create(save_interval_seconds=3600)
    box.out("head -c 50000000 /dev/urandom >/big")
    for block in [1000, 7000]:
        box.save()
        box.out(f"dd if=/dev/urandom of=/big bs=4096 count=1 seek={block} conv=notrunc")
        digest, before = box.out("md5sum /big"), read()
        box.save()
        assert read() - before < 2 * MIB
        box = (host := hosts.replace(host)).adopt(box)
        assert box.out("md5sum /big") == digest


def test_what_is_in_the_store_already_is_not_uploaded_again(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    box.out("head -c 30000000 /dev/urandom >/data")
    box.save()
    host.restart()
    host.gateway.requests.clear()
    box.snapshot(memory=False)
    (fork,) = box.fork(memory=False)
    host.settle()
    assert sum(len(request.body) for request in host.gateway.requests) < MIB
    # A collection also teaches a new server which blobs there are.
    host.cli("gc")
    (other := host.create()).write("/copy", fork.read("/data"))
    other.save()
    assert sum(len(request.body) for request in host.gateway.requests) < 10 * MIB


def test_pause_does_not_wait_for_its_save_which_starts_at_once(hosts: Hosts) -> None:
    box = (host := hosts.first()).create(save_interval_seconds=3600)
    box.save()
    box.out("echo last >/file")
    with host.gateway.stalling(lambda request: request.writes()) as stalled:
        box.pause()
        until(lambda: stalled)
        box.resume()
        box.pause()
        assert box.info()["save_lag_seconds"] > 0
    saved_by_itself(box)
    assert hosts.replace(host).adopt(box).read("/file") == b"last\n"


def test_server_that_is_stopped_saves_first(hosts: Hosts) -> None:
    box = (host := hosts.first()).create(save_interval_seconds=3600)
    box.save()
    box.out("echo last >/file")
    host.stop()
    assert hosts.replace(host).adopt(box).read("/file") == b"last\n"


def test_save_from_inside_returns_once_the_files_are_in_the_store(hosts: Hosts) -> None:
    box = (host := hosts.first()).create(save_interval_seconds=3600)
    save = "/dev/.hibernal/guest save"
    with host.gateway.hooked(lambda _: 500):
        assert b"cannot save" in box.run(f"echo zero >/file; {save}").stderr
    with ThreadPoolExecutor(4) as threads:
        saves = list(threads.map(lambda name: box.out(f"echo {name} >/{name}; {save}"), "abcd"))
    assert set(saves) <= set(box.history())
    assert hosts.replace(host).adopt(box).out("cat /a /b /c /d").split() == list("abcd")


def test_paths_that_are_left_out_never_reach_the_store(hosts: Hosts) -> None:
    box = (host := hosts.first()).create(leave_out=["/cache", "/workspace/token/"])
    secret = "head -c 30 /dev/urandom | base64"
    box.out(f"mkdir -p /cache/deep; {secret} >/cache/deep/file; {secret} >/workspace/token; echo kept >/kept")
    secrets = box.out("cat /cache/deep/file /workspace/token").split()
    box.out("mkdir -p /cache/out/sub; echo moved >/cache/out/sub/file; mkdir /in; echo gone >/in/file")
    box.save()
    box.out("mv /cache/out /out; mv /in /cache/in")
    (fork,), snapshot = box.fork(), box.snapshot()
    child = host.create(template=snapshot)
    box.pause("hibernated")
    with pytest.raises(Refused, match="archiving would lose them"):
        box.pause("archived")
    host.settle()
    everything = b"".join(map(hosts.bucket.read, hosts.bucket.objects()))
    assert not [secret for secret in secrets if secret.encode() in everything]

    host.cli("set", fork.id, "--save-all")
    fork.save()
    host = hosts.replace(host)
    for copy in map(host.adopt, [box, child]):
        assert copy.info()["recovery"]["save"]["memory"] is False
        assert copy.out("ls -d /cache /in /workspace/* 2>/dev/null; cat /kept /out/sub/file") == "kept\nmoved"
    assert host.adopt(fork).out("cat /cache/deep/file /workspace/token").split() == secrets


def test_rollback_keeps_out_what_its_snapshot_left_out_until_told_otherwise(hosts: Hosts) -> None:
    box = (host := hosts.first()).create(leave_out=["/cache"])
    box.out("echo mine >/cache")
    box.pause("stopped")
    snapshot = box.snapshot()
    host.cli("set", box.id, "--save-all")
    host.settle()
    box.roll_back(snapshot)
    assert box.info()["leave_out"] == ["/cache"]
    host.cli("set", box.id, "--save-all")
    box.save()
    assert hosts.replace(host).adopt(box).read("/cache") == b"mine\n"


@pytest.mark.parametrize("fault", ["errors", "slow"])
def test_sandbox_works_while_the_store_fails_and_the_lag_is_reported(hosts: Hosts, fault: str) -> None:
    box = (host := hosts.first("--save-interval=500ms")).create()
    box.save()
    gateway = host.gateway
    with gateway.hooked(lambda _: 503) if fault == "errors" else gateway.stalling(lambda it: it.writes()):
        box.out("echo one >/file")
        box.pause("hibernated")
        box.out("echo two >>/file")
        until(lambda: "saves_behind" in box.events())
        until(lambda: [sample for sample in box.call("GET", "metrics") if sample["save_lag_seconds"] > 1])
        assert box.info()["save_lag_seconds"] > 1 and host.store()["greatest_lag_seconds"] > 1
        if fault == "errors":
            assert "503" in box.info()["save_failure"] and "503" in host.cli("status").stdout.decode()
            with pytest.raises(Refused, match="unavailable"):
                box.save()
    until(lambda: box.events()[-1] == "saves_caught_up")
    assert (box.info()["save_lag_seconds"], box.info()["save_failure"]) == (0, None)
    assert hosts.replace(host).adopt(box).out("cat /file") == "one\ntwo"


def test_max_lag_holds_a_writer_until_the_store_catches_up(hosts: Hosts) -> None:
    box = (host := hosts.first()).create(max_lag_seconds=1)
    box.spawn(COUNTER)
    box.out("until [ -e /count ]; do sleep 0.01; done")
    box.save()
    (disk,) = host.subvolumes("disks")
    count = disk / "upper/count"
    with host.gateway.hooked(lambda _: 503):
        until(lambda: box.info()["held"])
        held_at = count.read_text()
        # Whatever else thaws a sandbox leaves this one as it is.
        box.snapshot(memory=False)
        box.pause()
        box.resume()
        host.restart()
        time.sleep(0.5)
        assert count.read_text() == held_at and box.info()["held"]
    until(lambda: count.read_text() != held_at)
    assert "saves_behind" in box.events()


def test_newer_local_disk_is_kept_through_a_failing_store_and_restarts(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    box.out("echo old >/file")
    box.save()
    with host.gateway.hooked(lambda _: 500):
        box.out("echo newer >/file")
        host.restart()
        assert box.read("/file") == b"newer\n"
        box.out("echo newest >/file")
        box.pause("stopped")
        host.reboot()
        until(lambda: host.store()["greatest_lag_seconds"] > 0)
        assert host.store()["standing"] == "unknown" and box.info()["save_lag_seconds"] > 0
    saved_by_itself(box)
    assert box.read("/file") == b"newest\n" and box.info()["recovery"] is None
    assert hosts.replace(host).adopt(box).read("/file") == b"newest\n"


@pytest.mark.parametrize("step", ["save.captured", "save.committed"])
def test_crash_during_a_save_leaks_nothing_and_the_save_is_made_again(hosts: Hosts, step: str) -> None:
    box = (host := hosts.first()).create(save_interval_seconds=3600)
    box.save()
    host.kill()
    host.start(crash_at=step)
    if host.process.poll() is None:
        host.cli("exec", box.id, "--", "touch", "/file", check=False)
        host.cli("save", box.id, check=False)
    host.process.wait(60)
    host.start()
    box.out("echo after >/file")
    box.save()
    assert host.subvolumes("captures") == []
    assert hosts.replace(host).adopt(box).read("/file") == b"after\n"


def test_sandbox_at_its_quota_is_saved_and_gets_back_what_it_deletes(hosts: Hosts) -> None:
    box = hosts.first().create(disk_bytes=32 * MIB)
    assert b"quota" in box.run("cat /dev/urandom >/fill").stderr
    box.save()
    box.out("rm /fill")
    until(lambda: box.run("head -c 20000000 /dev/urandom >/again || { rm /again; false; }").code == 0, 20)


def test_ephemeral_sandbox_is_not_saved(hosts: Hosts) -> None:
    box = (host := hosts.first()).create(lifetime_seconds=600)
    box.out("echo x >/file")
    box.pause()
    with pytest.raises(Refused, match="ephemeral"):
        box.save()
    assert box.info()["save_lag_seconds"] is None and host.store()["unsaved"] == 0
    assert hosts.bucket.objects("default/saves/sandbox") == {}


def test_without_a_store_the_server_says_what_a_lost_host_costs(server: Server, box: Box) -> None:
    assert "if this host is lost, its sandboxes are lost" in server.cli("status").stdout.decode()
    assert (box.info()["saved_at"], box.info()["save_lag_seconds"]) == (None, None)
    for command in [
        ["save", box.id],
        ["history", box.id],
        ["pause", box.id, "--to=archived"],
        ["gc"],
        ["recover"],
    ]:
        assert b"no store" in server.cli(*command, check=False).stderr
    assert b"needs a store" in server.cli("create", "--max-lag=5s", check=False).stderr
    assert b"no store" in box.run("hibernal save").stderr and box.state()[0] == "running"


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"leave_out": ["cache"]}, 'must start with "/"'),
        ({"leave_out": ["/a/../b"]}, 'have no ".."'),
        ({"leave_out": ["/"]}, "ephemeral"),
        ({"leave_out": ["/tmp/*.log"]}, "pattern"),
        ({"leave_out": [f"/{number}" for number in range(65)]}, "at most 64"),
        ({"save_interval_seconds": 0}, "at least half a second"),
        ({"metadata": {"hibernal.max_lag": "soon"}}, "not a duration"),
    ],
)
def test_unfit_save_settings_are_refused(server: Server, fields: dict[str, object], complaint: str) -> None:
    with pytest.raises(Refused, match=complaint):
        server.create(**fields)

"""Bucket mounts, with rclone on MinIO."""

import os
import shutil
import signal
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from harness import MIB, kernel, until
from harness.hosts import Host, Hosts
from harness.interpreter import Python
from harness.s3 import PASSWORD, REGION, USER, Bucket, Gateway
from harness.server import Box, Refused
from harness.world import NAME, PRIVATE, World


class Setting:
    def __init__(self, hosts: Hosts) -> None:
        self.bucket, self.gateway = Bucket(hosts.backend), Gateway(hosts.backend)
        self.endpoint = f"http://127.0.0.1:{self.gateway.server_port}"
        self.flag = f"--private-hosts={self.endpoint}"
        self.host: Host = hosts.first(self.flag)

    def create(self, read_only: bool = False, **changes: Any) -> Box:
        source = {
            "type": "bucket",
            "url": f"s3://{self.bucket.name}/set",
            "endpoint": self.endpoint,
            "region": REGION,
        }
        source |= {"access_key_id": USER, "secret_access_key": PASSWORD} | changes
        return self.host.create(mounts=[{"path": "/bucket", "read_only": read_only, "source": source}])

    def rclones(self) -> int:
        return sum(name.startswith("bucket-") for name in kernel.sandboxes(self.host.owner))


@pytest.fixture
def it(hosts: Hosts) -> Iterator[Setting]:
    setting = Setting(hosts)
    yield setting
    setting.gateway.close()


def test_files_go_both_ways_and_the_keys_stay_outside(it: Setting, hosts: Hosts) -> None:
    it.bucket.write("set/deep/input", large := os.urandom(5 * MIB))
    it.bucket.write("beside", b"")
    box = it.create()
    assert (box.out("cd /bucket; find . -type f"), box.read("/bucket/deep/input")) == ("./deep/input", large)
    box.out("cd /bucket; echo one >'a b'; echo two >>'a b'; cp deep/input copy; /dev/.hibernal/guest flush")
    assert (it.bucket.read("set/a b"), it.bucket.read("set/copy")) == (b"one\ntwo\n", large)
    assert b"Read-only" in it.create(read_only=True).run("rm /bucket/copy").stderr
    seen = box.out("env; cat /proc/mounts /proc/self/mountinfo; cat /proc/[0-9]*/cmdline /proc/$$/environ")
    stored = it.host.stored().decode("latin-1")
    assert all(PASSWORD not in text for text in [seen, stored, str(box.info()), it.host.log.read_text()])
    (worker,) = box.fork(worker={"parent": box.id})
    assert (worker.info()["mounts"], box.fork()[0].out("cat '/bucket/a b'")) == ([], "one\ntwo")
    box.save()
    assert hosts.replace(it.host, it.flag).adopt(box).out("cat '/bucket/a b'") == "one\ntwo"


def test_mount_is_not_taken_from_a_process_that_only_helps_to_make_it(it: Setting, tmp_path: Path) -> None:
    # So many that the mount is likely to appear while the server looks through them.
    crowd = "for _ in {1..300}; do sleep 9 & done"
    for name in ["fusermount", "fusermount3"]:
        (helper := tmp_path / name).write_text(
            f'#!/bin/bash\n{crowd}; {shutil.which("fusermount3")} "$@"; kill $(jobs -p)'
        )
        helper.chmod(0o755)
    it.host.variables["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    it.host.restart()
    it.bucket.write("set/input", b"found")
    for _ in range(16):
        assert it.create().out("cat /bucket/input") == "found"


def test_mount_survives_sleep_a_restart_and_a_reboot(it: Setting) -> None:
    it.bucket.write("set/input", b"123456")
    python = Python(box := it.create())
    python("file = open('/bucket/input', 'rb', 0)")
    events: list[Callable[[], None]] = [box.pause, it.host.restart, lambda: box.pause("hibernated")]
    for expected, event in enumerate(events, 1):
        event()
        assert python("int(file.read(1))") == expected
    box.pause("hibernated")
    until(lambda: it.rclones() == 0)
    it.host.reboot()
    assert python("int(file.read(1))") == 4
    box.pause("stopped")
    assert box.out("cat /bucket/input") == "123456"


def test_flush_waits_for_closed_files_and_no_write_is_lost_with_its_sandbox(it: Setting) -> None:
    box, removed = it.create(), it.create()
    python = Python(box)
    python("log = open('/bucket/open', 'w', 1); log.write('still open\\n')")
    with it.gateway.hooked(lambda request: 403 if request.writes() else None):
        box.out("echo late >/bucket/late")
        removed.out("echo last >/bucket/last")
        removed.remove(purge=True)
        flush = box.spawn("/dev/.hibernal/guest flush")
        until(lambda: sum(request.writes("late") for request in it.gateway.requests) > 1)
        assert box.call("GET", f"commands/{flush}")["exit"] is None and it.bucket.objects() == {}
    assert box.output(flush, follow=True).code == 0 and it.bucket.read("set/late") == b"late\n"
    # The file is still open when the machine goes down.
    it.host.reboot()
    until(lambda: it.rclones() == 0 and len(it.bucket.objects()) == 3)
    assert [it.bucket.read(f"set/{name}") for name in ["last", "open"]] == [b"last\n", b"still open\n"]
    until(lambda: it.host.subvolumes("caches") == [])


def test_outage_of_the_bucket_costs_no_memory_and_holds_up_no_save(it: Setting) -> None:
    it.bucket.write("set/input", b"123456")
    python = Python(box := it.create())
    python("kept = 42")
    box.pause("hibernated")
    until(lambda: it.rclones() == 0)
    with it.gateway.hooked(lambda _: 503), pytest.raises(Refused, match="unavailable.*--no-memory"):
        box.resume()
    assert python("kept") == 42
    with it.gateway.stalling(lambda request: request.key == "set/input") as stalled:
        reader = box.spawn("cat /bucket/input")
        until(lambda: stalled)
        box.write("/file", b"saved meanwhile")
        box.save()
    assert box.output(reader, follow=True).stdout == b"123456"


def test_mount_comes_back_when_its_rclone_dies(it: Setting) -> None:
    it.bucket.write("set/input", b"123456")
    box = it.create()
    for pid in kernel.processes(it.host.owner, "/bucket-"):
        os.kill(pid, signal.SIGKILL)
    until(lambda: "mount_failed" in box.events())
    assert box.out("cat /bucket/input") == "123456"


def test_public_endpoint_works_and_a_private_one_or_a_wrong_key_is_refused(
    it: Setting, hosts: Hosts, world: World
) -> None:
    public = Gateway(hosts.backend, world.inside(lambda: socket.create_server(("", 9000))))
    it.bucket.write("set/file", b"text")
    for changes, phrase in [
        ({"endpoint": f"http://{PRIVATE[0]}:9000"}, "--private-hosts"),
        ({"endpoint": it.endpoint.replace("127.0.0.1", "localhost")}, "--private-hosts"),
        ({"secret_access_key": "wrong"}, "SignatureDoesNotMatch"),
        ({"url": "s3://no-such-bucket"}, "not found"),
    ]:
        with pytest.raises(Refused, match=f"cannot mount.*{phrase}"):
            it.create(False, **changes)
    assert (it.host.list(), list(public.requests), it.rclones()) == ([], [], 0)
    assert it.create(endpoint=f"http://{NAME}:9000").read("/bucket/file") == b"text"
    public.close()

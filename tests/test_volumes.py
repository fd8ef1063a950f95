"""Volumes and host folders."""

import os
from pathlib import Path
from typing import Any

import httpx
import pytest
from e2b import Sandbox, Volume, VolumeException, VolumePathNotFoundException

from harness import MIB, sh, until
from harness.hosts import Hosts, survey
from harness.interpreter import Python
from harness.server import Box, Refused, Server

# Two files that agree at every instant, except that the second may be one behind.
COUNT = (
    "n=0; while :; do n=$((n + 1)); for f in a b; do echo $n >/data/.$f; mv /data/.$f /data/$f; done; done"
)


def mounting(server: Server, *mounts: str) -> Box:
    return Box(
        server, server.cli("create", *(f"--volume={mount}" for mount in mounts)).stdout.decode().strip()
    )


@pytest.fixture
def data(server: Server) -> None:
    server.cli("volume", "create", "data")


def test_writes_are_seen_at_once_within_what_each_mount_allows(server: Server, data: None) -> None:
    writer = mounting(server, "data:/data")
    part = mounting(server, "data/team/a:/workspace/mine")
    reader = mounting(server, "data:/mnt/data:ro")
    writer.out("echo top >/data/top; ln -s /etc /data/out; ln -s ../../../.. /data/team/up")
    part.out("echo part >/workspace/mine/part")
    assert reader.out("cat /mnt/data/top /mnt/data/team/a/part") == "top\npart"
    assert part.out("ls /workspace/mine /workspace/mine/..").split() == [
        "/workspace/mine:",
        "part",
        "/workspace/mine/..:",
        "mine",
    ]
    assert b"Read-only" in reader.run("touch /mnt/data/new", user="root").stderr
    # A link in a subpath leads no further than the top of the volume.
    assert mounting(server, "data/team/up:/data:ro").out("ls /data").split() == ["out", "team", "top"]
    with pytest.raises(RuntimeError, match="cannot mount"):
        mounting(server, "data/out:/data:ro")
    make_subvolume = "import fcntl, os; "
    make_subvolume += (
        "fcntl.ioctl(os.open('/data', 0), 0x5000940e, bytearray(8) + b'sub'.ljust(4088, b'\\0'))"
    )
    assert (
        b"not implemented"
        in writer.run('python -c "$CODE"', env={"CODE": make_subvolume}, user="root").stderr
    )

    assert b"is mounted by" in server.cli("volume", "rm", "data", check=False).stderr
    for sandbox in server.list():
        Box(server, sandbox["id"]).remove()
    assert mounting(server, "data:/data").read("/data/top") == b"top\n"


def test_quota_is_the_volumes_own_and_can_be_changed(server: Server) -> None:
    server.cli("volume", "create", "small", "--size=16MiB")
    box, fill = (
        mounting(server, "small:/data"),
        "dd if=/dev/zero of={} bs=1M count=24 iflag=fullblock conv=fsync",
    )
    assert b"quota" in box.run(fill.format("/data/file")).stderr
    box.out(fill.format("/tmp/file"))
    with pytest.raises(Refused, match="disk_full"):
        server.call("PUT", "volumes/small/files?path=more", content=bytes(24 * MIB))
    server.cli("volume", "resize", "small", "100MiB")
    box.out(fill.format("/data/file"))
    assert b"more than" in server.cli("volume", "resize", "small", "20MiB", check=False).stderr
    assert box.out("ls -A /data") == "file"


def test_mounts_go_with_a_sandbox_and_their_files_do_not(server: Server, data: None) -> None:
    box = mounting(server, "data:/data", "data:/shown:ro")
    python = Python(box)
    python("log = open('/data/log', 'a', 1)")
    snapshot = box.snapshot()
    box.pause("hibernated")
    server.reboot()
    python("print('woken', file=log)")
    (fork,) = box.fork()
    python.within(fork)("print('fork', file=log)")
    python.within(copy := server.create(template=snapshot))("print('copy', file=log)")
    box.roll_back(snapshot)
    python("print('rolled back', file=log)")
    box.call("POST", "reset")
    for each in [box, fork, copy]:
        assert (
            each.out("cat /shown/log; touch /shown/x 2>/dev/null || true; ls /data")
            == "woken\nfork\ncopy\nrolled back\nlog"
        )
        assert each.info()["recovery"] is None


def test_memory_that_had_a_writable_mount_is_not_restored_onto_a_read_only_one(
    server: Server, data: None
) -> None:
    snapshot = mounting(server, "data:/data").snapshot()
    reader = mounting(server, "data:/data:ro")
    reader.roll_back(snapshot)
    assert b"Read-only" in reader.run("touch /data/new", user="root").stderr
    assert reader.info()["recovery"]["reason"] == "restore_failed"


@pytest.mark.parametrize(
    ("mounts", "phrase"),
    [
        (["none:/data"], 'volume "none" was not found'),
        (["data:/"], "nothing can be mounted"),
        (["data:/proc/x"], "nothing can be mounted"),
        (["data:/a", "data:/a/b"], "overlap"),
        (["data/../x:/a"], '".."'),
        (["data:/bin"], "/usr/bin"),
        (["data:/etc/passwd"], "cannot mount"),
        (["/etc:/a:ro"], "--host-folders"),
        (["s3://../x:/a"], "s3://bucket/prefix"),
        (["data"], "data:/data"),
    ],
)
def test_unfit_mount_is_refused(server: Server, data: None, mounts: list[str], phrase: str) -> None:
    with pytest.raises(RuntimeError) as refused:
        mounting(server, *mounts)
    assert phrase in str(refused.value) and server.list() == []


def test_host_folders_are_those_of_the_operator_and_a_lost_one_locks_nobody_out(
    server: Server, scratch: Path
) -> None:
    sh(
        f"cd {scratch}; mkdir -p shown/sub; mkdir -m 777 shared; echo host >shown/sub/file; "
        f"ln -s {scratch} shown/out"
    )
    box = mounting(server, f"{scratch}/shown/sub:/shown:ro", f"{scratch}/shared:/shared")
    box.pause("hibernated")
    box.out("cp /shown/file /shared/; ! touch /shown/new", user="root")
    assert ((scratch / "shared/file").read_text(), (scratch / "shared/file").stat().st_uid) == (
        "host\n",
        0x7000_0000,
    )
    for mount in [
        f"{scratch}/shown:/a",
        f"{scratch}/shown/out:/a:ro",
        f"{scratch}/shown/../data:/a:ro",
        f"{scratch}/shown2:/a:ro",
    ]:
        assert server.cli("create", f"--volume={mount}", check=False).returncode == 1, mount
    box.pause("stopped")
    sh(f"rm -r {scratch}/shared")
    assert box.out("cat /shown/file; ls /shared; ! touch /shared/new", user="root") == "host"
    assert box.events()[-2:] == ["mount_failed", "booted"]


def test_e2b_sdk_reaches_a_volume_with_and_without_a_sandbox(server: Server, tmp_path: Path) -> None:
    volume = Volume.create("data")
    with pytest.raises(VolumeException, match="already"):
        Volume.create("data")
    assert [it.volume_id for it in Volume.list()] == [Volume.connect(volume.volume_id).volume_id]
    volume.make_dir("/a/b", force=True)
    assert volume.write_file("/a/b/file", "one", uid=5, gid=6, mode=0o604).size == 3
    with pytest.raises(VolumeException, match="exists"):
        volume.write_file("/a/b/file", "two")
    volume.write_file("/c/large", large := os.urandom(3 * MIB), force=True)
    assert volume.update_metadata("/a/b/file", mode=0o644).uid == 5
    assert [(it.path, it.type.value) for it in volume.list("/a", depth=2)] == [
        ("/a/b", "directory"),
        ("/a/b/file", "file"),
    ]

    (canary := tmp_path / "canary").write_text("host")
    sandbox = Sandbox.create(volume_mounts={"/data": volume})
    sandbox.commands.run(
        f"cd /data; cp a/b/file c/copy; mkfifo pipe; ln -s {tmp_path} out; ln -s ../../../../..{canary} up"
    )
    assert (volume.read_file("/c/copy"), volume.read_file("/c/large", "bytes")) == ("one", large)
    assert sandbox.get_info().volume_mounts == [{"name": "data", "path": "/data"}]
    attempts: list[Any] = [volume.read_file, volume.remove, lambda path: volume.update_metadata(path, mode=0)]
    for attempt in attempts:
        with pytest.raises(VolumePathNotFoundException):
            attempt("/out/canary")
    with pytest.raises(VolumePathNotFoundException):
        volume.read_file("/up")
    with pytest.raises(VolumeException, match="regular"):
        volume.read_file("/pipe")
    assert volume.get_info("/out").target == str(tmp_path)
    for path in ["/out", "/a"]:
        volume.remove(path)
    assert (volume.exists("/a/b"), canary.read_text()) == (False, "host")
    other = {"Authorization": f"Bearer {Volume.create('other').token}"}
    assert (
        httpx.get(f"{server.url}/volumecontent/{volume.volume_id}/dir?path=/", headers=other).status_code
        == 401
    )
    sandbox.kill()
    assert (Volume.destroy(volume.volume_id), Volume.destroy(volume.volume_id)) == (True, False)


def test_volume_is_saved_unasked_at_one_instant_and_recovered(hosts: Hosts) -> None:
    host = hosts.first("--save-interval=500ms")
    for name in ["data", "alone", "gone"]:
        host.cli("volume", "create", name, "--size=64MiB")
    host.call("PUT", "volumes/alone/files?path=deep/file", content=b"uploaded")
    box = mounting(host, "data:/data")
    box.out("cp -a /play /data/; ln /data/play/a/a/a /data/play/link; chown 5:6 /data/play/link")
    expected = survey(box, "/data/play")
    # The writer is not saved itself.
    mounts = [{"path": "/data", "source": {"type": "volume", "name": "data"}}]
    (writer := host.create(mounts=mounts, lifetime_seconds=600)).spawn(COUNT)
    until(lambda: len(host.call("GET", "volumes/data/saves")) > 6)
    writer.remove()
    for number, save in enumerate(host.call("GET", "volumes/data/saves")[1:4]):
        host.cli("volume", "create", f"past{number}", f"--from=data@{save['id']}")
        a, b = (int(host.http.get(f"/api/volumes/past{number}/files?path={name}").text) for name in "ab")
        assert a - b in (0, 1)
    box.out("echo last >/data/last")
    box.pause("hibernated")
    host.cli("volume", "rm", "gone", "past0", "past1", "past2")
    host.settle()

    host = hosts.replace(host)
    box = host.adopt(box)
    assert [(it["name"], it["quota_bytes"]) for it in host.call("GET", "volumes")] == [
        ("alone", 64 * MIB),
        ("data", 64 * MIB),
    ]
    assert host.http.get("/api/volumes/alone/files?path=deep/file").text == "uploaded"
    assert (box.read("/data/last"), survey(box, "/data/play")) == (b"last\n", expected)
    assert box.info()["recovery"]["save"]["memory"] and host.report("verify")["damaged"] == []
    assert (
        b"quota" in box.run("dd if=/dev/zero of=/data/large bs=1M count=80 conv=fsync; rm /data/large").stderr
    )


def test_save_receipt_and_maximum_lag_of_a_sandbox_cover_its_volumes(hosts: Hosts) -> None:
    host = hosts.first("--save-interval=1h")
    host.cli("volume", "create", "data")
    box = mounting(host, "data:/data")
    box.out("echo saved >/data/saved")
    box.save()
    box.out("echo keyed >/data/keyed", env={"HIBERNAL_OP": "once"})
    host = hosts.replace(host)
    box = host.adopt(box)
    assert box.out("cat /data/saved /data/keyed") == "saved\nkeyed"
    box.call("PATCH", "", json={"max_lag_seconds": 1})
    with host.gateway.stalling(lambda request: request.writes("/volume/")):
        box.spawn(COUNT)
        until(lambda: box.info()["held"])
    until(lambda: not box.info()["held"])
    box.remove()
    mounts = [{"path": "/data", "source": {"type": "volume", "name": "data"}}]
    ephemeral = host.create(mounts=mounts, lifetime_seconds=600, max_lag_seconds=1)
    with host.gateway.stalling(lambda request: request.writes("/volume/")):
        ephemeral.spawn(COUNT)
        until(lambda: ephemeral.info()["held"])
    until(lambda: not ephemeral.info()["held"])


def test_unsaved_writes_of_a_replaced_server_are_kept_when_it_takes_its_store_back(hosts: Hosts) -> None:
    old = hosts.first("--save-interval=1h")
    old.cli("volume", "create", "data")
    (box := mounting(old, "data:/data")).save()
    old.settle()
    box.out("echo old >/data/file")
    (new := hosts.empty()).cli("recover")
    new.call("PUT", "volumes/data/files?path=file", content=b"new\n")
    new.cli("volume", "save", "data")
    until(lambda: old.store()["standing"] == "fenced" and box.state()[0] == "stopped")
    with pytest.raises(Refused, match="taken the store over"):
        old.call("PUT", "volumes/data/files?path=file", content=b"late")
    assert b"unsaved writes" in old.cli("recover", check=False).stderr
    names = [volume["name"] for volume in old.call("GET", "volumes")]
    assert [old.http.get(f"/api/volumes/{name}/files?path=file").text for name in names] == ["new\n", "old\n"]

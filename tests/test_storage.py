"""The pool, templates, and the ways in which overlayfs on btrfs can corrupt files."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from harness import GIB, MIB, sh, until
from harness.server import Box, Refused, Server

Start = Callable[..., Server]


def test_new_files_never_share_an_inode_number_with_the_templates(box: Box) -> None:
    box.out("cd /workspace; seq 5000 | xargs touch; mkdir $(seq -f d%g 200)")
    box.pause("stopped")
    assert box.out("find / -xdev ! -type d -links 1 -printf '%D %i\\n' | sort | uniq -d", user="root") == ""


def test_hard_links_made_in_a_sandbox_stay_linked(box: Box) -> None:
    box.out("echo one >a; ln a b; sudo ln /etc/debian_version /etc/linked")
    box.pause("stopped")
    box.out("echo two >>a; echo extra | sudo tee -a /etc/linked")
    assert box.out("cat b; tail -n 1 /etc/debian_version") == "one\ntwo\nextra"
    options = box.out("grep ' / ' /proc/self/mountinfo")
    assert "index=on" not in options and "metacopy=on" not in options


def test_template_files_can_be_renamed_and_deleted_for_one_sandbox_only(server: Server, box: Box) -> None:
    script = """python -c 'import os; os.rename("/usr/share/perl", "/opt/perl")'
        rm -r /etc/apt /etc/issue; mkdir /etc/apt; chown user /etc/profile"""
    box.out(script, user="root")
    box.pause("stopped")
    look = "ls -d /usr/share/perl /opt/perl/* /etc/issue /etc/apt/* 2>/dev/null | cut -d/ -f2,3 | uniq"
    assert box.out(f"{look}; stat -c %U /etc/profile").split() == ["opt/perl", "user"]
    assert server.create().out(look).split() == ["etc/apt", "etc/issue", "usr/share"]


def test_sandbox_cannot_make_a_subvolume_that_a_snapshot_would_miss(box: Box) -> None:
    create = """import fcntl, os
fcntl.ioctl(os.open(".", os.O_RDONLY), 0x5000940E, bytearray(bytes(8) + b"nested".ljust(4088, bytes(1))))"""
    assert b"Function not implemented" in box.run(f"python -c '{create}'", user="root").stderr
    assert box.run("test -e nested", user="root").code == 1


def test_pool_is_fully_allocated_and_keeps_no_access_times(server: Server) -> None:
    image = (server.directory / "pool.img").stat()
    assert image.st_blocks * 512 >= image.st_size
    options = sh(f"findmnt --noheadings --output=OPTIONS {server.directory}/pool").strip().split(",")
    assert "noatime" in options and not [name for name in options if name.startswith(("discard", "flushon"))]


def test_loop_file_grows_as_sandboxes_fill_it_and_purging_frees_all(another_server: Start) -> None:
    server = another_server("--spares=0")
    first = server.call("GET", "status")["pool_bytes"]
    box = server.create(disk_bytes=first + 2 * GIB)
    box.out("fallocate -l 5G one")
    until(lambda: server.call("GET", "status")["pool_bytes"] > first)
    box.out("fallocate -l 4G two")
    box.remove(purge=True)
    pool = server.directory / "pool"
    until(lambda: not list((pool / "disks").iterdir()))
    sh(f"btrfs subvolume sync -s 1 {pool}")
    until(lambda: sh(f"btrfs qgroup show {pool} 2>/dev/null").count("\n1/") == 1)
    until(lambda: server.call("GET", "status")["pool_free_bytes"] > first)


def test_loop_file_grows_for_data_that_is_still_in_the_page_cache(another_server: Start) -> None:
    server = another_server("--spares=0")
    first = server.call("GET", "status")["pool_bytes"]
    box = server.create()
    # This leaves a little more than the 4 GiB at which the file grows.
    box.out("fallocate -l 3900M most")
    box.out("head -c 300000000 /dev/zero >cached")
    until(lambda: server.call("GET", "status")["pool_bytes"] > first, 10)


@pytest.fixture
def small_disk(scratch: Path, request: pytest.FixtureRequest) -> Iterator[Path]:
    path = scratch / "small-disk"
    sh(f"""mkdir {path}; truncate -s 1200M {path}.img; mkfs.{request.param} -q {path}.img
        mount -o loop {path}.img {path}""")
    yield path
    until(lambda: os.system(f"umount --quiet {path}") == 0)
    sh(f"rm -r {path} {path}.img")


@pytest.mark.parametrize("small_disk", ["ext4 -m 0"], indirect=True)
def test_full_host_disk_refuses_new_work_and_damages_nothing(small_disk: Path, another_server: Start) -> None:
    server = another_server("--pool-max=600MiB", "--host-reserve=100MiB", parent=small_disk)
    box, spare = server.create(), server.create()
    box.write("/precious", b"kept")
    sh(f"cat /dev/zero >{small_disk}/filler 2>/dev/null || sync")
    with pytest.raises(Refused, match="disk_full.*host's disk"):
        server.create()
    box.out("head -c 50000000 /dev/urandom >/more; sync; sha1sum /more >/sum")
    for _ in range(20):
        box.pause()
        box.resume()
    server.restart()
    spare.remove(purge=True)
    (small_disk / "filler").unlink()
    server.reboot()
    assert box.out("sha1sum -c /sum; cat /precious") == "/more: OK\nkept"
    server.create().out("true")


def test_full_pool_gives_up_removed_sandboxes_and_keeps_the_others(another_server: Start) -> None:
    server = another_server("--pool-max=600MiB", "--spares=0")
    for _ in range(20):
        server.create().remove()
    removed, box = server.create(), server.create()
    removed.out("head -c 150000000 /dev/urandom >/big")
    removed.remove()
    box.write("/precious", b"kept")
    until(lambda: b"quota" in box.run("cat /dev/zero >>/big").stderr and removed.state()[0] == "purged")
    assert removed.state() == ("purged", "pool_full")
    sh(f"btrfs subvolume sync -s 1 {server.directory}/pool")
    box.run("cat /dev/zero >>/big")
    with pytest.raises(Refused, match="disk_full.*pool"):
        server.create()
    box.pause("stopped")
    assert box.out("cat /precious; rm /big") == "kept"


@pytest.mark.parametrize("small_disk", ["btrfs"], indirect=True)
def test_data_directory_on_btrfs_is_the_pool(small_disk: Path, another_server: Start) -> None:
    server = another_server(parent=small_disk)
    assert b"quota" in server.create(disk_bytes=32 * MIB).run("cat /dev/zero >/big").stderr.lower()
    assert not (server.directory / "pool.img").exists()
    server.close()
    sh(f"btrfs subvolume delete {server.directory}/pool/templates/*")


def test_named_device_is_the_pool(scratch: Path, another_server: Start) -> None:
    image = scratch / "device.img"
    device = sh(f"truncate -s 1G {image}; mkfs.btrfs -q {image} >&2; losetup --find --show {image}").strip()
    try:
        server = another_server(f"--pool-device={device}")
        box = server.create()
        box.write("/file", b"kept")
        server.reboot()
        assert box.read("/file") == b"kept" and device in server.call("GET", "status")["pool"]
    finally:
        sh(f"losetup --detach {device}; rm {image}")


@pytest.mark.parametrize("packing", ["directory", "tar", "tar.gz", "tar.xz"])
def test_imported_template_is_exact(server: Server, tiny_root: Path, tmp_path: Path, packing: str) -> None:
    root = source = Path(shutil.copytree(tiny_root, tmp_path / "root", symlinks=True))
    sh(f"""cd {root}; echo text >a; chown 1234:5678 a; chmod 4750 a; ln a b; ln -s /nowhere link
        mkdir -m 1777 shared; touch -d 2001-02-03T04:05:06Z a""")
    if packing != "directory":
        source = tmp_path / f"root.{packing}"
        sh(f"tar --auto-compress --create --file {source} --directory {root} .")
    server.cli("template", "import", "exact", str(source))
    found = server.create(template="exact").out(
        "stat -c '%u:%g %a %h %Y' /b; stat -c %a /shared; readlink /link"
    )
    assert found.split("\n") == ["1234:5678 4750 2 981173106", "1777", "/nowhere"]
    server.cli("template", "rm", "exact")


def test_replacing_a_template_leaves_old_sandboxes_on_the_old_one(
    another_server: Start, tiny_root: Path, tmp_path: Path
) -> None:
    server, root = another_server(), shutil.copytree(tiny_root, tmp_path / "root", symlinks=True)
    old = server.create()
    old.pause("stopped")
    (root / "version").write_text("2")
    server.cli("template", "import", "base", str(root))
    assert (old.run("cat /version").code, server.create().out("cat /version")) == (1, "2")
    old.remove(purge=True)
    until(lambda: len(list((server.directory / "pool/templates").iterdir())) == 1)


def test_bad_archive_is_refused_and_writes_nothing_outside(
    server: Server, tiny_root: Path, tmp_path: Path
) -> None:
    (canary := tmp_path / "canary").mkdir(mode=0o777)
    sh(f"""cd {tmp_path}; tar -cf whole.tar -C {tiny_root} .; head -c 500000 whole.tar >cut.tar
        gzip <whole.tar | head -c 500000 >cut.tar.gz; echo 'FROM debian' >text.tar; : >empty.tar
        mkdir -p one two/link; ln -s {canary} one/link; touch two/link/escaped
        cp whole.tar escape.tar; tar -rf escape.tar -C one link; tar -rf escape.tar -C two link/escaped""")
    for name in ["cut.tar", "cut.tar.gz", "text.tar", "empty.tar"]:
        with pytest.raises(Refused, match="invalid"):
            server.call("PUT", "templates/bad", content=(tmp_path / name).read_bytes())
    assert [template["name"] for template in server.call("GET", "templates")] == ["base"]
    server.cli("template", "import", "bad", str(tmp_path / "escape.tar"), check=False)
    server.cli("template", "rm", "bad", check=False)
    assert list(canary.iterdir()) == []


def test_every_copy_of_a_file_takes_quota(server: Server) -> None:
    box = server.create(disk_bytes=64 * MIB)
    box.out("head -c 20M /dev/urandom >a; cp a b; cmp a b")
    assert b"failed to clone" in box.run("cp --reflink=always a c").stderr
    assert b"quota" in box.run("cp a c && cp a d && cp a e").stderr

"""A sandbox's files as an ordinary tar, and sandboxes from tars."""

import io
import json
import tarfile
from pathlib import Path
from typing import Any

import pytest

from harness import MIB, sh, until
from harness.hosts import Host, Hosts, survey
from harness.server import Box, Server

OPERATIONS = Path(__file__).with_name("file_operations.py").read_text()
MANIFEST = ".hibernal-export/manifest.json"


def imported(server: Server, tar: Path, *flags: str) -> Box:
    return Box(server, server.cli("import", str(tar), *flags).stdout.decode().strip())


def as_a_tar_keeps_it(box: Box) -> dict[str, Any]:
    """Without times, and without sockets."""
    return {path: it[:3] + it[4:] for path, it in survey(box).items() if not it[0].startswith("0o14")}


def test_export_is_an_ordinary_tar_that_imports_whole_on_another_server(hosts: Hosts, tmp_path: Path) -> None:
    box = (host := hosts.first()).create(name="work", env={"SECRET": "hunter2"}, leave_out=["/token"])
    box.out('python -S -c "$CODE" 3 300', env={"CODE": OPERATIONS})
    box.out("find /play -type f -size +20000k -exec rm {} + && echo odd >'/new\nline\\'")
    box.out("for n in $(seq 30); do echo $n | dd of=/sparse bs=2M seek=$n; done; truncate -s 100M /sparse")
    box.out("""python -S -c 'import os; os.setxattr("/play", "user.a=b", b"\\n12 path=etc\\n")'""")
    before = as_a_tar_keeps_it(box)
    box.out("echo hunter2 >/token")
    host.cli("export", "work", str(tar := tmp_path / "work.tar"))
    assert b"hunter2" not in tar.read_bytes() and tar.stat().st_size < 100 * MIB
    sh(f"cd {tmp_path}; tar -xf {tar} 2>/dev/null; sha256sum --quiet --check .hibernal-export/SHA256SUMS")
    manifest = json.loads((tmp_path / MANIFEST).read_text())
    assert (manifest["format"], manifest["sandbox"]["id"], manifest["template"]) == (1, box.id, "base")

    other = hosts.empty(store=f"{hosts.bucket.url}/other")
    assert as_a_tar_keeps_it(copy := imported(other, tar, "--name=copy")) == before
    copy.save()
    other = hosts.replace(other, store=f"{hosts.bucket.url}/other")
    assert as_a_tar_keeps_it(other.adopt(copy)) == before


def test_chosen_directories_of_any_point_are_laid_over_a_template(hosts: Hosts, tmp_path: Path) -> None:
    box = (host := hosts.first()).create()
    box.out("mkdir -p /srv/a /srv/b; echo old >/srv/a/file; echo b >/srv/b/file; chown -R 7:8 /srv")
    save = box.save()
    box.out("echo new >/srv/a/file; ln -s /srv /link")
    box.pause("archived")
    tar = tmp_path / "part.tar"
    tar.write_bytes(host.cli("export", box.id, "-", "--path=/srv/a/", f"--from={save}").stdout)
    assert box.state()[0] == "archived"
    assert (
        imported(host, tar).out("cat /srv/a/file; ls /srv; stat -c %u:%g /srv /srv/a") == "old\na\n7:8\n7:8"
    )
    for path in ["/missing", "/link/a"]:
        assert (
            b"is not in the sandbox"
            in host.cli("export", box.id, str(tar), f"--path={path}", check=False).stderr
        )
    assert tarfile.is_tarfile(tar)


@pytest.mark.parametrize("packing", ["-c", "-cz --format=pax", "-c --zstd --format=ustar", "-cJ --sparse"])
def test_plain_tar_from_elsewhere_imports(server: Server, tmp_path: Path, packing: str) -> None:
    sh(f"""cd {tmp_path}; mkdir -p project/src; cd project; echo code >src/main.py; truncate -s 1M hole
        ln src/main.py linked; chmod 555 src; tar {packing} --owner=501 --group=20 -f ../project.tar .""")
    box = imported(server, tmp_path / "project.tar", "--into=/home/user/project")
    listing = box.out("cd /home/user/project; cat src/main.py; stat -c '%U %h %s' linked hole")
    assert listing == "code\nuser 2 5\nuser 1 1048576"
    assert (
        imported(server, tmp_path / "project.tar").out("stat -c %u /src/main.py; python -V").startswith("501")
    )


def test_export_of_a_templates_own_files_goes_over_them(box: Box, tmp_path: Path) -> None:
    box.server.cli("export", box.id, str(tar := tmp_path / "bin.tar"), "--path=/usr/bin", "--path=/bin")
    assert imported(box.server, tar).out("stat -c %h /bin/perl; perl -e 'print 7'") == "2\n7"
    sh(f"cd {tmp_path}; mkdir bin; echo mine >bin/tool; truncate -s 1M hole; tar -cf {tar} bin")
    assert imported(box.server, tar).out("cat /usr/bin/tool") == "mine"
    sh(f"cd {tmp_path}; tar --format=pax --sparse -cf {tar} hole")
    assert b"sparse file in pax form" in box.server.cli("import", str(tar), check=False).stderr


def test_plain_tar_of_a_root_needs_no_template(server: Server, small_root: Path) -> None:
    assert imported(server, small_root, "--root").out("ls /play; ls /usr/bin/git || true") == "a\nb"


def repacked(data: bytes, change: dict[str, bytes | None]) -> bytes:
    with (
        tarfile.open(fileobj=io.BytesIO(data)) as old,
        tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as new,
    ):
        for member in old:
            content = file.read() if member.isfile() and (file := old.extractfile(member)) else b""
            if (content := change.get(member.name.removeprefix("./"), content)) is not None:
                member.size = len(content)
                new.addfile(member, io.BytesIO(content))
    return out.getvalue()


def test_export_that_is_damaged_cut_or_newer_makes_no_sandbox(hosts: Hosts, tmp_path: Path) -> None:
    host: Host = hosts.first()
    box, tar = host.create(), tmp_path / "bad.tar"
    box.out("echo mine >/play/file")
    whole = host.cli("export", box.id, "-", "--path=/play").stdout
    for data, complaint in [
        (repacked(whole, {"play/file": b"changed"}), "does not have its checksum"),
        (repacked(whole, {"play/file": None}), "lacks"),
        (repacked(whole, {".hibernal-export/SHA256SUMS": None}), "lacks its checksums"),
        (repacked(whole, {MANIFEST: b'{"format": 2}'}), "format 2, which needs a newer Hibernal"),
        (whole[: len(whole) // 2], "not a whole tar|cannot unpack"),
        (b"PK\3\4 this is a zip" * 100, "not a whole tar"),
        (b"", "not a whole tar"),
    ]:
        tar.write_bytes(data)
        with pytest.raises(RuntimeError, match=complaint):
            imported(host, tar)
    assert [it["id"] for it in host.list()] == [box.id]
    until(lambda: len(host.subvolumes("disks")) == len(host.subvolumes("templates")) == 1)


def test_tar_that_is_imported_leads_nowhere_outside_and_obeys_the_quota(
    server: Server, tmp_path: Path
) -> None:
    (outside := tmp_path / "outside").mkdir()
    with tarfile.open(tar := tmp_path / "links.tar", "w") as archive:
        link = tarfile.TarInfo("out")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("out/escaped"))
    server.cli("import", str(tar), check=False)
    with tarfile.open(tar, "w") as archive:
        archive.addfile(tarfile.TarInfo(f"{'../' * 12}{outside}/escaped"))
    assert b"leads out" in server.cli("import", str(tar), check=False).stderr
    assert list(outside.iterdir()) == []
    sh(f"cd {tmp_path}; head -c 40M /dev/zero >big; tar -czf {tar} big")
    assert b"quota" in server.cli("import", str(tar), "--disk=16MiB", check=False).stderr

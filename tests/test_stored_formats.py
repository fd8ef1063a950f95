"""What an earlier version has stored opens whole. fixtures/make.py made these."""

import io
import tarfile
from pathlib import Path
from typing import Any

import pytest

from harness import sh
from harness.hosts import Hosts
from harness.server import Box

FIXTURES = Path(__file__).with_name("fixtures")


def members(tar: bytes) -> dict[str, Any]:
    def facts(it: tarfile.TarInfo) -> list[Any]:
        content = file.read() if it.isfile() and (file := archive.extractfile(it)) else None
        return [it.type, it.mode, it.uid, it.gid, it.linkname, it.pax_headers, content]

    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        return {it.name: facts(it) for it in archive if not it.name.endswith("manifest.json")}


def exported(box: Box) -> dict[str, Any]:
    return members(box.server.cli("export", box.id, "-").stdout)


@pytest.mark.parametrize("version", [1])
def test_store_and_export_of_every_version_open_whole(hosts: Hosts, version: int) -> None:
    export = FIXTURES / f"export-v{version}.tar.gz"
    expected = members(export.read_bytes())
    assert expected["linked"][1:4] == [0o4750, 1000, 1001] and len(expected) > 450

    sh(f"tar -C {hosts.scratch} -xf {FIXTURES}/store-v{version}.tar.gz")
    host = hosts.empty(store=f"file://{hosts.scratch}/store")
    assert host.report("verify")["damaged"] == []
    host.cli("recover", f"--master-key={hosts.scratch}/master.key")
    assert exported(box := Box(host, "fixture")) == expected
    assert host.create(template="kept").read("/etc/kept") == b"kept\n"
    assert host.create(template="base:stable").read("/etc/deleted") == b"deleted\n"
    assert box.read("/data/deep/file") == b"on a volume"

    # New saves build on the old ones.
    box.write("/new", b"new")
    box.save()
    host.cli("gc")
    assert host.create(template="fixture@now").read("/numbers") == box.read("/linked")
    assert exported(Box(host, host.cli("import", str(export)).stdout.decode().strip())) == expected

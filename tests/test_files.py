import hashlib
import io
import os
import random
import socket
import tarfile
from collections.abc import Callable, Iterator

import httpx
import pytest
from e2b import FilesystemEventType, Sandbox

from harness import GIB, MIB, until
from harness.server import KEY, Box, Refused, Server

NAMES = [
    "日本語.txt",
    "a b",
    'say "hi"',
    "it's",
    "100%",
    "%41",
    "a+b",
    "line\nbreak",
    "a\\b",
    "a;b=c",
    "é" * 127 + "x",
]


def noise(size: int) -> Iterator[bytes]:
    block = random.Random(size).randbytes(MIB)
    for start in range(0, size, MIB):
        yield (start.to_bytes(8, "big") + block)[: min(MIB, size - start)]


def digest(chunks: Iterator[bytes]) -> str:
    total = hashlib.sha1()
    for chunk in chunks:
        total.update(chunk)
    return total.hexdigest()


def as_form(chunks: Iterator[bytes]) -> Iterator[bytes]:
    yield b'--edge\r\nContent-Disposition: form-data; name="file"; filename="data"\r\n\r\n'
    yield from chunks
    yield b"\r\n--edge--\r\n"


@pytest.mark.parametrize("size", [0, 19_000, pytest.param(GIB, marks=pytest.mark.long)])
@pytest.mark.parametrize("api", ["native", "e2b"])
def test_transfers_are_exact_and_leave_server_memory_flat(
    server: Server, box: Box, size: int, api: str
) -> None:
    server.peak_memory()
    before, sandbox = server.peak_memory(), Sandbox.connect(box.id)
    if api == "native":
        box.write("data", noise(size))
        url = f"/api/sandboxes/{box.id}/files?path=data"
    else:
        kind = {"Content-Type": "multipart/form-data; boundary=edge"}
        server.http.post(
            sandbox.upload_url("data"), content=as_form(noise(size)), headers=kind
        ).raise_for_status()
        url = sandbox.download_url("data")
    with server.http.stream("GET", url) as response:
        assert digest(response.iter_bytes()) == digest(noise(size)) == box.out("sha1sum <data")[:40]
    assert server.peak_memory() - before < 32 * MIB


def test_cut_upload_is_an_error_and_the_native_one_keeps_the_old_file(server: Server, box: Box) -> None:
    box.write("/workspace/data", b"old")
    signed = httpx.URL(Sandbox.connect(box.id).upload_url("other")).raw_path.decode()
    for line in [f"PUT /api/sandboxes/{box.id}/files?path=/workspace/data", f"POST {signed}"]:
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            # The file is written in whole blocks, so the part is longer than one.
            head = f"{line} HTTP/1.1\r\nX-API-Key: {KEY}\r\nContent-Length: 9000000\r\n\r\n"
            client.sendall(head.encode() + b"part\n" * 200_000)
            until(lambda: box.out("grep -rlsx part /workspace . || true"))
            client.shutdown(socket.SHUT_WR)
            assert not client.recv(4096).startswith(b"HTTP/1.1 2")
        until(lambda: box.out("ls -A /workspace") == "data")
    assert box.read("/workspace/data") == b"old"


def test_upload_that_is_bad_from_the_start_leaves_the_file_alone(sandbox: Sandbox) -> None:
    sandbox.files.write("file", "old")
    answer = httpx.post(
        sandbox.upload_url("file"), content=b"not gzip at all", headers={"Content-Encoding": "gzip"}
    )
    assert (answer.status_code, sandbox.files.read("file")) == (400, "old")


def test_awkward_names_go_through_write_list_read_and_a_stop(box: Box) -> None:
    sandbox = Sandbox.connect(box.id)
    for name in NAMES:
        sandbox.files.write(f"one/{name}", name)
        box.write(f"native/{name}", name.encode())
    sandbox.files.write_files([{"path": f"many/{name}", "data": name} for name in NAMES])
    box.pause("stopped")
    for directory in ["one", "native", "many"]:
        assert sorted(entry.name for entry in sandbox.files.list(directory)) == sorted(NAMES)
        for name in NAMES:
            assert (
                sandbox.files.read(f"{directory}/{name}") == box.read(f"{directory}/{name}").decode() == name
            )
    assert [httpx.get(sandbox.download_url(f"one/{name}")).text for name in NAMES] == NAMES


def test_odd_entries_do_not_break_a_listing_and_survive_an_archive(server: Server, box: Box) -> None:
    box.out(r"""mkdir odd; cd odd; echo raw >"$(printf 'bad\377')"; ln -s nowhere dangling; mkfifo pipe
        touch -d '9999-12-31 23:59' future""")
    entries = {entry.name: entry for entry in Sandbox.connect(box.id).files.list("odd")}
    assert sorted(entries) == ["bad\ufffd", "dangling", "future", "pipe"]
    assert entries["dangling"].symlink_target == "nowhere"
    with pytest.raises(Refused, match="not a regular file"):
        box.read("odd/pipe")
    archive = server.http.get(f"/api/sandboxes/{box.id}/archive?path=odd").content
    with tarfile.open(fileobj=io.BytesIO(archive)) as opened:
        assert "bad\udcff" in {name.removeprefix("./") for name in opened.getnames()}
    box.call("PUT", "archive?path=copy", content=archive)
    assert box.out("cat copy/bad*; readlink copy/dangling") == "raw\nnowhere"


def test_signed_url_grants_one_path_one_way_for_a_time(server: Server, sandbox: Sandbox) -> None:
    Sandbox.create().files.write("secret", "another's")
    sandbox.files.write("secret", "mine")
    url = sandbox.download_url("secret", use_signature_expiration=100)
    assert httpx.get(url).text == "mine"
    assert httpx.get(url.replace("path=secret", "path=/etc/shadow")).status_code == 401
    assert httpx.post(url, content=b"overwritten").status_code == 401
    assert httpx.get(f"{server.url}/files?path=secret").status_code == 401
    expired = httpx.get(sandbox.download_url("secret", use_signature_expiration=-10))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}
    sandbox.pause()
    assert httpx.get(url).status_code == 502


def test_ranges_and_files_that_misstate_their_size(server: Server, box: Box) -> None:
    box.write("digits", b"0123456789")

    def get(range: str) -> tuple[int, str | None, bytes]:
        answer = server.http.get(f"/api/sandboxes/{box.id}/files?path=digits", headers={"Range": range})
        return (
            answer.status_code,
            answer.headers.get("Content-Range"),
            answer.content if answer.is_success else b"",
        )

    assert get("bytes=2-4") == (206, "bytes 2-4/10", b"234")
    assert get("bytes=-3") == get("bytes=7-99") == (206, "bytes 7-9/10", b"789")
    assert get("bytes=10-") == (416, "bytes */10", b"")
    box.write("digits", large := os.urandom(MIB + 7))
    assert get("bytes=5-700000") == (206, f"bytes 5-700000/{MIB + 7}", large[5:700001])
    assert get("bytes=-4100")[2] == large[-4100:]
    assert box.read("/proc/sys/kernel/random/boot_id").decode().strip() == box.boot_id()


def test_overwriting_keeps_the_mode(box: Box) -> None:
    box.out("touch native e2b; chmod 700 native e2b")
    box.write("native", b"new")
    Sandbox.connect(box.id).files.write("e2b", "new")
    assert box.out("stat -c '%a %U' native e2b") == "700 user\n700 user"


def test_watch_sees_changes_in_directories_made_after_it(box: Box) -> None:
    with box.stream("GET", "watch?path=/workspace&recursive=true") as lines:
        assert next(lines) == {"type": "started"}
        box.out("mkdir /workspace/new")
        assert next(lines) == {"type": "changed", "name": "new", "kind": "create"}
        box.out(": >/workspace/new/file")
        assert next(lines) == {"type": "changed", "name": "new/file", "kind": "create"}


def test_polled_watch_lasts_through_a_pause_and_a_restart(server: Server, sandbox: Sandbox) -> None:
    watch = sandbox.files.watch_dir("/workspace")
    sandbox.pause()
    server.restart()
    sandbox.connect().files.make_dir("/workspace/new")
    first, *_ = until(watch.get_new_events)
    assert (first.name, first.type) == ("new", FilesystemEventType.CREATE)


def test_archive_of_the_root_with_a_file_that_grows_is_whole(another_server: Callable[..., Server]) -> None:
    box = another_server().create()
    box.out(f"head -c {24 * MIB} /dev/zero >/log; echo last >/z")
    box.spawn("while :; do echo line >>/log; usleep 1000; done")
    answer = box.server.http.get(f"/api/sandboxes/{box.id}/archive", params={"path": "/"})
    with tarfile.open(fileobj=io.BytesIO(answer.content)) as archive:
        sizes = {it.name.removeprefix("./"): it.size for it in archive}
    assert sizes["z"] == 5 and sizes["log"] >= 24 * MIB and "bin/busybox" in sizes and "proc" not in sizes
    with pytest.raises(Refused, match="cannot be archived"):
        box.call("GET", "archive", params={"path": "/proc"})

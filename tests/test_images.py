"""Templates from images: in registries, as OCI layouts, and from `docker save`."""

import gzip
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import httpx
import pytest
from e2b import PtySize, Sandbox

from harness import MIB, ROOT, sh, until
from harness.hosts import Hosts
from harness.images import (
    PASSWORD,
    REGISTRY,
    USER,
    Image,
    Member,
    Registry,
    digest,
    directory,
    hard_link,
    member,
    symlink,
    tar,
    tar_of,
)
from harness.server import Box, Server

ACCOUNTS = tar(
    member("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:1234:1234::/home/app:/bin/sh\n"),
    member("etc/profile", b'export PATH=/bin\nfor script in /etc/profile.d/*.sh; do . "$script"; done\n'),
    directory("etc/profile.d"),
)
SETTINGS = {
    "Env": ["A=image", "B=image", "C=image", "PATH=/opt/bin:/bin"],
    "User": "app",
    "WorkingDir": "/srv/app",
}
SHOW = 'echo "$A $B $C $PATH $(id -u) $(pwd)"'
SHOWN = "image create command /opt/bin:/bin 1234 /srv/app"
LIST = r"""cd /tree; find . | sort | while read -r path; do stat -c '%N %A %u:%g %h' "$path"; done"""


def upload(server: Server, members: list[Member], name: str = "image") -> httpx.Response:
    return server.http.put(f"/api/templates/{name}", content=tar(*members))


def pull(server: Server, reference: str, password: str = PASSWORD) -> tuple[int, str]:
    login = ["--username", USER] if password else []
    done = server.cli(
        "template", "import", "image", reference, *login, input=f"{password}\r\n".encode(), check=False
    )
    return done.returncode, done.stderr.decode()


def names(server: Server) -> list[str]:
    return [template["name"] for template in server.call("GET", "templates")]


def test_env_user_and_workdir_hold_everywhere_and_yield_to_create_and_command(
    hosts: Hosts, tiny_root: Path
) -> None:
    host = hosts.first()
    upload(host, Image([tar_of(tiny_root), ACCOUNTS], SETTINGS).layout()).raise_for_status()
    box = host.create(template="image", env={"B": "create", "C": "create"})

    def check(box: Box) -> None:
        assert box.out(SHOW, env={"C": "command"}) == SHOWN
        assert box.out(SHOW, env={"C": "command"}, terminal={"cols": 80, "rows": 24}).strip() == SHOWN
        assert box.out("id -u; pwd", user="root", cwd="/tmp") == "0\n/tmp"

    check(box)
    for state in ["hibernated", "stopped"]:
        box.pause(state)
        check(box)
    check(box.fork()[0])
    check(host.create(template=box.snapshot()))
    box.save()
    host.settle()
    host = hosts.replace(host)
    check(host.adopt(box))
    check(host.create(template="image", env={"B": "create"}))


def test_image_without_bash_serves_the_e2b_sdk_and_its_login_shells(builder: Server, tiny_root: Path) -> None:
    upload(builder, Image([tar_of(tiny_root), ACCOUNTS], SETTINGS).saved()).raise_for_status()
    sandbox = Sandbox.create("image", envs={"B": "create"})
    assert sandbox.commands.run(SHOW, envs={"C": "command"}).stdout.strip() == SHOWN
    terminal, seen = sandbox.pty.create(PtySize(24, 200), envs={"C": "command"}), []
    sandbox.pty.send_stdin(terminal.pid, f"{SHOW}; exit\n".encode())
    terminal.wait(on_pty=seen.append)
    assert SHOWN.encode() in b"".join(seen)
    sandbox.files.write("/srv/app/note", "text")
    assert [(entry.name, entry.owner) for entry in sandbox.files.list("")] == [("note", "app")]


def test_image_with_one_program_and_no_shell_or_accounts_works(builder: Server) -> None:
    layer = tar(member("id", (ROOT / "target/busybox").read_bytes(), mode=0o755))
    upload(builder, Image([layer], {"User": "65532:65532"}).layout()).raise_for_status()
    box = builder.create(template="image")
    box.write("/tmp/file", b"kept")
    box.pause("hibernated")
    assert box.collect("POST", "commands", json={"argv": ["/id"]}).stdout.startswith(b"uid=65532 gid=65532")
    assert box.read("/tmp/file") == b"kept"


@pytest.mark.parametrize("form", ["layout", "layout directory", "saved", "registry"])
def test_layers_give_the_exact_tree_and_leave_the_host_alone(
    builder: Server, request: pytest.FixtureRequest, tiny_root: Path, tmp_path: Path, form: str
) -> None:
    (canary := tmp_path / "canary").write_text("host")
    lower = tar(
        *map(
            directory,
            ["tree", "tree/opaque", "tree/opaque/sub", "tree/gone", "tree/was-directory", "tree/real"],
        ),
        *map(member, ["tree/opaque/old", "tree/opaque/sub/old", "tree/gone/file", "tree/was-directory/file"]),
        *map(member, ["tree/deleted", "tree/was-file"]),
        member("tree/setuid", b"program", mode=0o4755, uid=5, gid=6),
        member("tree/shared", b"old"),
        hard_link("tree/twin", "tree/shared"),
        symlink("tree/inward", "real"),
        symlink("tree/canary", str(canary)),
        symlink("tree/overwritten", str(canary)),
        symlink("tree/hidden", str(canary)),
    )
    upper = tar(
        directory("tree/opaque", 0o700, uid=7),
        directory("tree/opaque/sub"),
        member("tree/opaque/sub/new"),
        # It may come after what the same layer puts there.
        member("tree/opaque/.wh..wh..opq"),
        *map(member, ["tree/.wh.gone", "tree/.wh.deleted", "tree/.wh.hidden", "tree/.wh.never"]),
        *map(member, ["tree/was-directory", "tree/inward/through", "tree/overwritten"]),
        directory("tree/was-file", 0o1777),
        member("tree/shared", b"new"),
        hard_link("tree/linked", "tree/setuid"),
        member("tree/pipe", type=tarfile.FIFOTYPE),
    )
    image = Image([tar_of(tiny_root), lower, tar(), upper])
    if form == "registry":
        assert pull(builder, request.getfixturevalue("registry").push("tree", image))[0] == 0
    else:
        (source := tmp_path / "image.tar").write_bytes(
            tar(*(image.saved() if form == "saved" else image.layout()))
        )
        if form == "layout directory":
            sh(f"mkdir {tmp_path}/layout; tar -C {tmp_path}/layout -xf {source}")
            source = tmp_path / "layout"
        builder.cli("template", "import", "image", str(source))
    box = builder.create(template="image")
    assert box.out(LIST).replace("'", "").splitlines() == [
        ". drwxr-xr-x 0:0 1",
        f"./canary -> {canary} lrwxrwxrwx 0:0 1",
        "./inward -> real lrwxrwxrwx 0:0 1",
        "./linked -rwsr-xr-x 5:6 2",
        "./opaque drwx------ 7:0 1",
        "./opaque/sub drwxr-xr-x 0:0 1",
        "./opaque/sub/new -rw-r--r-- 0:0 1",
        "./overwritten -rw-r--r-- 0:0 1",
        "./pipe prw-r--r-- 0:0 1",
        "./real drwxr-xr-x 0:0 1",
        "./real/through -rw-r--r-- 0:0 1",
        "./setuid -rwsr-xr-x 5:6 2",
        "./shared -rw-r--r-- 0:0 1",
        "./twin -rw-r--r-- 0:0 1",
        "./was-directory -rw-r--r-- 0:0 1",
        "./was-file drwxrwxrwt 0:0 1",
    ]
    assert (box.out("cat /tree/shared /tree/twin"), canary.read_text()) == ("newold", "host")


def test_hostile_or_damaged_image_is_refused_and_leaves_nothing(builder: Server, tmp_path: Path) -> None:
    (canary := tmp_path / "canary").write_text("host")
    up, good = "../" * 20 + str(tmp_path).lstrip("/"), Image([tar(member("file", b"content" * 1000))])

    def layers(*members: Member) -> list[Member]:
        return Image([tar(directory("tmp"), *members)]).layout()

    def with_first(members: list[Member], change: Any) -> list[Member]:
        return [member(members[0][0].name, change(members[0][1])), *members[1:]]

    two = json.dumps(json.loads(good.saved()[-1][1]) * 2).encode()
    cases = [
        (layers(member(f"{up}/canary")), "leads out"),
        (layers(member(f"{up}/.wh.canary")), "leads out"),
        (layers(member("tmp/.wh...")), "leads out"),
        (layers(hard_link("link", f"{up}/canary")), "leads out"),
        (layers(symlink("link", "../../tmp"), member("link/canary")), "leads out"),
        (layers(symlink("link", str(tmp_path)), member("link/.wh.canary")), "leads out"),
        (layers(hard_link("link", str(canary))), "cannot unpack"),
        (layers(member("zeros", bytes(700 * MIB))), "decompression bomb"),
        (with_first(good.saved(), lambda data: data.replace(b"content", b"changed")), "its digest is"),
        (with_first(good.layout(), lambda data: data[:-30]), "layer 1"),
        ([symlink(good.saved()[0][0].name, str(canary)), *good.saved()[1:]], "layer 1"),
        ([good.layout()[0], *with_first(good.layout()[1:], lambda data: data + b" ")], "damaged"),
        ([*good.saved()[:-1], member("manifest.json", two)], "several images"),
        (Image(good.layers, architecture="s390x").saved(), "linux/s390x"),
    ]
    before = builder.subvolumes("templates")
    for members, phrase in cases:
        answer = upload(builder, members)
        assert answer.status_code == 400 and phrase in answer.json()["detail"], (phrase, answer.text)
    bomb = gzip.compress(tar(member("zeros", bytes(700 * MIB))), 1)
    assert "decompression bomb" in builder.http.put("/api/templates/image", content=bomb).text
    until(lambda: set(builder.subvolumes("templates")) <= set(before))
    assert ("image" in names(builder), list(tmp_path.iterdir()), canary.read_text()) == (
        False,
        [canary],
        "host",
    )


def test_registry_takes_credentials_and_each_layer_is_fetched_once(
    builder: Server, registry: Registry, tiny_root: Path
) -> None:
    first, second = (Image([tar_of(tiny_root), tar(member("version", text))]) for text in [b"1", b"2"])
    reference = registry.push("team/app", Image([tar()], architecture="s390x"), first)
    assert "wants credentials" in pull(builder, reference, "")[1]
    assert "refuses the credentials" in pull(builder, reference, "wrong")[1]
    assert "no such image" in pull(builder, f"{REGISTRY}/team/other")[1]
    assert "image" not in names(builder)
    code, log = pull(builder, reference)
    assert code == 0 and "layer 2 of 2" in log and PASSWORD not in builder.log.read_text()
    assert builder.create(template="image").read("/version") == b"1"

    registry.push("team/app", second)
    assert "layer 1 of 2: cached" in pull(builder, reference)[1]
    assert builder.create(template="image").read("/version") == b"2"
    assert registry.downloads(first.blobs()[0]) == 1
    assert pull(builder, f"{REGISTRY}/team/app@{digest(first.blobs()[-1])}")[0] == 0
    assert builder.create(template="image").read("/version") == b"1"


def test_download_that_is_cut_or_changed_is_refused(
    builder: Server, registry: Registry, tiny_root: Path
) -> None:
    image = Image([tar_of(tiny_root)])
    reference, layer = registry.push("app", image), image.blobs()[0]
    other = Image([image.layers[0].replace(b"BusyBox", b"EvilBox")]).blobs()[0]
    for served in [layer[: len(layer) // 2], other]:
        registry.stored(layer).write_bytes(served)
        code, log = pull(builder, reference)
        assert code == 1 and "layer 1 of 1" in log.splitlines()[-1] and "image" not in names(builder)
    registry.stored(layer).write_bytes(layer)
    assert pull(builder, reference)[0] == 0


def test_tokens_and_redirects_work_but_never_lead_to_a_private_address(
    builder: Server, tiny_root: Path
) -> None:
    blobs = {digest(blob): blob for blob in Image([tar_of(tiny_root)]).blobs()}
    blobs["latest"], asked = list(blobs.values())[-1], []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            asked.append(self.headers["Host"])
            parts, headers, body = self.path.split("/"), {}, b""
            if parts[1].startswith("token?") and "pull" in self.path:
                status, body = 200, b'{"access_token": "granted"}'
            elif parts[1] == "storage":
                status, body = 200, blobs[parts[2]]
            elif self.headers["Authorization"] != "Bearer granted":
                status, headers = (
                    401,
                    {"WWW-Authenticate": 'Bearer realm="http://127.0.0.1:5001/token",service="hub"'},
                )
            else:
                host = {"app": "127.0.0.1", "name": "localhost", "address": "127.0.0.2"}[parts[2]]
                status, headers = 307, {"Location": f"http://{host}:5001/storage/{parts[4]}"}
            self.send_response(status)
            for name, value in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with ThreadingHTTPServer(("", 5001), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        for reference in [
            "127.0.0.1:5001/name",
            "127.0.0.1:5001/address",
            "localhost:5001/app",
            "127.0.0.1:1/app",
        ]:
            assert "--private-hosts" in pull(builder, reference, "")[1], reference
        assert pull(builder, "127.0.0.1:5001/app", "")[0] == 0
        hub.shutdown()
    assert set(asked) == {"127.0.0.1:5001"} and builder.create(template="image").out("id -u") == "0"

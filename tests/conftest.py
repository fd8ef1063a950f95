import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

import pytest
from e2b import Sandbox

from harness import BASE, ROOT, kernel, require_isolation, sh, until
from harness.effects import Effects
from harness.hosts import Hosts
from harness.images import REGISTRY, Registry
from harness.s3 import Minio, Mock
from harness.server import Box, Server
from harness.world import MIRROR, World


@pytest.fixture(scope="session")
def scratch(request: pytest.FixtureRequest) -> Iterator[Path]:
    require_isolation()
    directory = Path(tempfile.mkdtemp(prefix="hibernal-test-", dir="/var/tmp"))
    with ExitStack() as stack:
        if request.config.getoption("postgres"):
            from harness.postgres import Postgres

            stack.callback((postgres := Postgres(Path(tempfile.mkdtemp(dir=directory)))).crash)
            Server.new_catalog = postgres.create
        yield directory
    sh(f"rm -rf --one-file-system {directory}")


@pytest.fixture(scope="session")
def world(scratch: Path) -> Iterator[World]:
    world = World(scratch)
    yield world
    world.close()


@pytest.fixture
def effects(world: World) -> Iterator[Effects]:
    with Effects.start(world) as effects:
        yield effects
        effects.answering.set()
        effects.shutdown()


def close_without_a_trace(server: Server, scratch: Path, before: dict[str, list[str]]) -> None:
    server.close()
    try:
        until(lambda: kernel.inventory(scratch) == before, 20)
    finally:
        assert kernel.inventory(scratch) == before
        assert kernel.cgroups(server.owner) == []


@pytest.fixture(scope="session")
def shared_server(scratch: Path, world: World) -> Iterator[Server]:
    before = kernel.inventory(scratch)
    folders = f"--host-folders={scratch}/shown,{scratch}/shared:rw"
    server = Server(
        scratch / "data", MIRROR, folders, f"--private-hosts=http://{REGISTRY},http://127.0.0.1:5001"
    )
    # Importing the template is slow under emulation, so the lab's VM comes with that done.
    if prepared := os.environ.get("PREPARED_DATA"):
        Path(prepared).rename(server.directory)
    server.start()
    if not prepared:
        server.cli("template", "import", "base", str(BASE))
    os.environ.update(
        {name: value for name, value in server.env.items() if name.startswith(("E2B_", "OPEN_SANDBOX_"))}
    )
    yield server
    close_without_a_trace(server, scratch, before)


@pytest.fixture
def server(shared_server: Server) -> Iterator[Server]:
    """A server with the base template and no sandboxes, which the E2B SDKs point at."""
    logged = shared_server.log.stat().st_size
    yield shared_server
    if shared_server.process.poll() is not None:
        shared_server.start()
    shared_server.purge_all()
    log = shared_server.log.read_bytes()[logged:].decode()
    assert [line for line in log.splitlines() if " ERROR " in line or "panicked" in line] == []


@pytest.fixture
def builder(server: Server) -> Iterator[Server]:
    """The same server, for a test that makes templates. In the end nothing may be left of them."""
    names = {template["name"] for template in server.call("GET", "templates")}
    server.cli("template", "prune")
    before = set(server.subvolumes("templates"))
    yield server
    server.purge_all()
    made = [*server.call("GET", "templates"), *server.call("GET", "builds")]
    for name in {it["name"] for it in made} - names:
        server.cli("template", "rm", name)
    server.cli("template", "prune")
    until(lambda: set(server.subvolumes("templates")) <= before)


@pytest.fixture
def team(server: Server) -> Iterator[Server]:
    """The same server, with the admin key of a new team that has the base template."""
    name = f"team-{os.urandom(4).hex()}"
    team = server.with_key(server.call("POST", "teams", json={"name": name, "templates": ["base"]})["key"])
    yield team
    team.purge_all()
    server.cli("team", "rm", name)
    assert team.http.get("/api/status").status_code == 401


@pytest.fixture
def registry(scratch: Path) -> Iterator[Registry]:
    registry = Registry(scratch / "registry")
    yield registry
    registry.close()
    shutil.rmtree(registry.home)


@pytest.fixture
def box(server: Server) -> Box:
    return server.create()


@pytest.fixture
def sandbox(server: Server) -> Sandbox:
    return Sandbox.create()


@pytest.fixture(scope="session")
def tiny_root(scratch: Path) -> Path:
    """A root directory with nothing but a static BusyBox."""
    root = scratch / "tiny"
    (root / "bin").mkdir(parents=True)
    shutil.copy(ROOT / "target/busybox", root / "bin")
    for name in set(sh(f"{root}/bin/busybox --list").split()) - {"busybox"}:
        (root / "bin" / name).symlink_to("busybox")
    return root


@pytest.fixture
def another_server(server: Server, scratch: Path, tiny_root: Path) -> Iterator[Callable[..., Server]]:
    """Starts further servers beside the shared one, whose base template is the tiny root."""
    started: list[Server] = []

    def start(*flags: str, parent: Path = scratch) -> Server:
        started.append(other := Server(Path(tempfile.mkdtemp(dir=parent)), *flags))
        other.log = scratch / f"{other.directory.name}.log"
        other.start()
        other.cli("template", "import", "base", str(tiny_root))
        return other

    yield start
    for other in started:
        other.close()
        assert kernel.cgroups(other.owner) == []
        shutil.rmtree(other.directory)


@pytest.fixture(scope="session")
def small_root(scratch: Path, tiny_root: Path) -> Path:
    """A tar of the tiny root with Python, and with files in /play to change."""
    root, libraries = scratch / "small", "ld-linux* libc.so* libm.so* libz.so* libexpat.so* libsqlite3.so*"
    members = [
        "./usr/bin/python3*",
        "./usr/lib/python3.11",
        *(f"./usr/lib/*/{it}" for it in libraries.split()),
    ]
    sh(f"""set -f; cp -a {tiny_root} {root}; cd {root}
        tar -xf {BASE} --wildcards --exclude=test --exclude='config-*' {" ".join(members)}
        ln -s usr/lib lib; ln -s $(dirname $(find usr/lib -name libc.so.6)) lib64
        ln -s /usr/bin/python3 bin/python
        for directory in play/{{a,b}}/{{a,b,c}}; do
            mkdir -p $directory; seq 3000 >$directory/a; echo $directory >$directory/b
        done
        mkdir workspace; tar -cf {root}.tar .""")
    return root.with_suffix(".tar")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--minio", action="store_true", help="use MinIO, and not a mock of S3")
    parser.addoption("--postgres", action="store_true", help="keep catalogs in PostgreSQL, and not in SQLite")
    parser.addoption("--lane", default="1/1", help="with 2/3, run the second of every three tests")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    lane, lanes = map(int, config.getoption("lane").split("/"))
    # The tests of one module that share a costly template stay together.
    kept = {"test_interpreter": 0}
    items[:] = [item for at, item in enumerate(items) if kept.get(item.path.stem, at) % lanes == lane - 1]


@pytest.fixture
def hosts(request: pytest.FixtureRequest, scratch: Path, small_root: Path) -> Iterator[Hosts]:
    """Starts servers that share a new bucket, and whose base template is the small root."""
    directory = Path(tempfile.mkdtemp(dir=scratch))
    backend = Minio(directory) if request.config.getoption("minio") else Mock()
    hosts = Hosts(directory, backend, small_root)
    yield hosts
    try:
        hosts.close()
    finally:
        backend.close()
    shutil.rmtree(directory)

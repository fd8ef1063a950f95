import tempfile
from collections.abc import Iterator
from pathlib import Path

import pytest

from harness.hosts import Hosts
from harness.kubernetes import ControlPlane
from harness.nodes import Cluster
from harness.postgres import Postgres


@pytest.fixture(scope="session")
def control_plane(scratch: Path) -> Iterator[ControlPlane]:
    yield (control_plane := ControlPlane(scratch / "control-plane"))
    control_plane.close()


@pytest.fixture(scope="session")
def database(scratch: Path) -> Iterator[Postgres]:
    yield (postgres := Postgres(Path(tempfile.mkdtemp(dir=scratch))))
    postgres.crash()


@pytest.fixture
def cluster(hosts: Hosts, control_plane: ControlPlane, database: Postgres) -> Iterator[Cluster]:
    yield Cluster(hosts, control_plane, database)
    # pytest shows this only for a test that has failed.
    for host in hosts.all:
        print(f"{host.url}:\n{host.log.read_text()}")

"""Docker inside sandboxes."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import httpx
import pytest

from harness import BASE, GIB, ROOT, isolations, kernel, until
from harness.hosts import Host, Hosts
from harness.s3 import Mock
from harness.server import Box, Refused
from harness.world import MIRROR, NAME, PRIVATE, World

pytestmark = pytest.mark.long

BUILD = r"""mkdir -p app/bin; cd app; install ../busybox bin/
cat >Dockerfile <<END
FROM scratch
COPY bin /bin
RUN ["/bin/busybox", "--install", "/bin"]
RUN mkdir /www; echo built >/www/index.html; touch /www/deleted
RUN rm /www/deleted
CMD ["httpd", "-f", "-h", "/www"]
END
cat >compose.yaml <<END
services:
  web: {image: app, ports: ["8080:80"], restart: always, stop_grace_period: 0s}
  client: {image: app, command: "wget -qO /kept/page http://web", volumes: ["kept:/kept"]}
volumes: {kept: {}}
END
docker build -qt app ."""


@pytest.fixture(scope="module")
def hosts(scratch: Path, world: World) -> Iterator[Hosts]:
    hosts = Hosts(Path(tempfile.mkdtemp(dir=scratch)), Mock(), BASE)
    hosts.flags = (MIRROR, *isolations.FLAGS, "--pool-max=8GiB")
    yield hosts
    hosts.close()
    shutil.rmtree(hosts.scratch)


@pytest.fixture(scope="module")
def store(hosts: Hosts) -> str:
    return f"file://{hosts.scratch}/store"


@pytest.fixture(scope="module")
def built(hosts: Hosts, store: str) -> None:
    """The first create builds the template. The snapshot has an image that Docker has built."""
    host = hosts.first(store=store)
    box = Box(host, host.cli("create", "--docker").stdout.decode().strip())
    box.write("busybox", (ROOT / "target/busybox").read_bytes())
    box.out(BUILD)
    box.snapshot(name="with-image")
    box.remove(purge=True)


@pytest.fixture
def host(hosts: Hosts, built: None) -> Host:
    return hosts.all[-1]


def page(box: Box) -> str:
    answer = httpx.get(f"{box.server.url}/", headers={"Host": f"8080-{box.id}.localhost"}, timeout=60)
    return answer.text if answer.is_success else ""


@pytest.mark.timeout(600)
def test_docker_runs_in_a_microvm_and_hibernates_with_its_containers(host: Host) -> None:
    box = host.create(docker=True, isolation="microvm", public_ports=[8080])
    box.write("busybox", (ROOT / "target/busybox").read_bytes())
    # On an emulated CPU that is shared, the daemon can take longer than the minute for which a command waits.
    until(lambda: box.run("docker version").code == 0, 200)
    box.out("chmod +x busybox; tar -c busybox | docker import - app")
    serve = "/busybox head -c 9 /dev/urandom | /busybox md5sum >/www/index.html; /busybox httpd -f -h /www"
    box.out(f"docker run -d --name web -p 8080:80 --tmpfs /www app /busybox sh -c '{serve}'")
    token = until(lambda: page(box))
    box.pause("hibernated")
    assert page(box) == token
    assert box.out(f"docker exec web /busybox wget -qO- http://{NAME}/hello") == "hello from outside"
    box.remove(purge=True)


def test_compose_runs_with_published_ports_and_forks_with_its_images_and_volumes(host: Host) -> None:
    box = host.create(template="with-image", public_ports=[8080])
    box.out("cd app; docker compose up -d web && docker compose run --rm client")
    assert until(lambda: page(box)) == "built\n"
    assert box.out(f"docker run --rm app wget -qO- http://{NAME}/hello") == "hello from outside"
    assert b"can't connect" in box.run(f"docker run --rm app wget -qO- http://{PRIVATE[0]}/hello").stderr
    (fork,) = box.fork()
    assert fork.out("docker run --rm -v app_kept:/kept app cat /kept/page") == "built"
    assert until(lambda: page(fork)) == "built\n"
    for each in [box, fork]:
        each.remove(purge=True)
    assert kernel.sandboxes(host.owner) == set()


def test_containers_stay_within_the_sandboxes_limits_and_pause_with_it(host: Host) -> None:
    host.cli("volume", "create", "data")
    mounts = [{"path": "/data", "read_only": True, "source": {"type": "volume", "name": "data"}}]
    box = host.create(template="with-image", memory_bytes=GIB // 4, mounts=mounts)
    fill = "dd if=/dev/zero of=/dev/null bs=400M count=1 iflag=fullblock"
    assert box.run(f"docker run --rm app {fill}").code == 137
    for script in [
        "mount -o remount,bind,rw /data",
        "echo 9999 | tee $(find /sys/fs/cgroup -maxdepth 3 -path '*/work/pids.max')",
        "mkdir $(find /sys/fs/cgroup -maxdepth 2 -name work | head -1)/../beside",
        "mknod /tmp/disk b 7 0",
        "echo 1 >/proc/sys/vm/drop_caches",
    ]:
        assert box.run(script, user="root").code not in (0, 127), script
    box.out("docker run -d --name idle app && docker pause idle && docker run -d app sleep 1000")
    # These nest deeper than a path can be long.
    nest = "import os\nfor _ in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)"
    script = 'cd $(find /sys/fs/cgroup -maxdepth 3 -path "*/work/docker" | tail -1) && python -c "$CODE"'
    box.out(script, user="root", env={"CODE": nest})
    box.call("POST", "resize", json={"cpus": 1})
    assert box.out("docker run --rm app nproc") == "1"
    box.pause()
    states = {
        Path(f"/proc/{pid}/stat").read_text().split()[2]
        for pid in kernel.processes(host.owner, "/work/docker")
    }
    assert "R" not in states and box.out("docker ps -q | wc -l") == "2"
    box.remove(purge=True)
    assert kernel.sandboxes(host.owner) == set()


def test_it_is_stopped_instead_of_hibernated_and_the_operator_can_forbid_it(host: Host) -> None:
    box = host.create(template="with-image")
    for ask in [lambda: box.pause("hibernated"), lambda: box.snapshot(memory=True)]:
        with pytest.raises(Refused, match="cannot_dump.*Docker"):
            ask()
    with host.running_with("--hibernate-after=0s"):
        box.out("docker run --rm app true")
        box.pause()
        until(lambda: box.state() == ("stopped", "cannot_hibernate"))
    assert box.info()["recovery"]["reason"] == "cannot_hibernate"
    with host.running_with("--allow-docker=false"):
        for fields in [
            {"docker": True},
            {"template": "with-image"},
            {"metadata": {"hibernal.docker": "true"}},
        ]:
            with pytest.raises(Refused, match="forbids"):
                host.create(**fields)
        assert box.out("ls app; sudo mount -t tmpfs none /mnt || echo refused").split()[-2:] == [
            "compose.yaml",
            "refused",
        ]
    box.remove(purge=True)


def test_sandbox_recovered_on_another_pool_still_has_its_image(hosts: Hosts, host: Host, store: str) -> None:
    box = host.create(template="with-image")
    box.out("printf 'FROM app\\nRUN rm /www/index.html; echo 2 >/www/two' | docker build -qt second -")
    assert box.out("docker run --rm second ls /www") == "two"
    box.save()
    box = hosts.replace(host, store=store).adopt(box)
    assert box.out("docker run --rm second ls /www; docker run --rm app ls /www") == "two\nindex.html"

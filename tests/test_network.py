import random
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from harness import kernel, sh, until
from harness.server import Box, Server
from harness.world import HOST, NAME, PRIVATE, PUBLIC, World


def reaches(box: Box, address: str, port: int = 80) -> bool:
    return box.run(f"timeout 3 bash -c ': </dev/tcp/{address}/{port}'").code == 0


def test_outbound_works_with_names_from_the_hosts_resolver(server: Server, world: World) -> None:
    content = random.Random(0).randbytes(5_000_000)
    (world.files / "large").write_bytes(content)
    boxes = [server.create() for _ in range(3)]
    # All have one address, and here one source port too.
    fetch = f"curl -s --local-port 40000 http://{NAME}/large"
    with ThreadPoolExecutor() as threads:
        assert all(threads.map(lambda box: box.run(fetch).stdout == content, boxes))
    assert boxes[0].out(f"RES_OPTIONS=use-vc getent ahostsv4 {NAME}").split()[0] == PUBLIC
    assert boxes[0].run("getent hosts unknown.example.test").code == 2


def test_private_addresses_and_the_host_are_out_of_reach(box: Box, world: World) -> None:
    for address in PRIVATE:
        socket.create_connection((address, 80)).close()
        assert not reaches(box, address), address
    with socket.create_server(("", 8099)):
        links = sh(f"ip -4 -oneline address show hib{box.server.owner}").split()[3].split("/")[0]
        gateway = box.out("ip route show default").split()[2]
        assert [reaches(box, address, 8099) for address in [HOST, links, gateway]] == [False] * 3
    assert reaches(box, PUBLIC)
    assert box.out("ip -6 route show default; ip -6 address show scope global") == ""


def test_metadata_addresses_are_in_the_refused_set(server: Server) -> None:
    router = f"nsenter --net={server.directory}/run/router nft"
    forward = sh(f"{router} list chain ip router forward")
    assert forward.index("jump screen") < forward.index("goto deny") < forward.index("accept")
    assert "ip daddr @private meta mark set 0x00000000" in sh(f"{router} list chain ip router screen")
    for address in ["169.254.169.254", "168.63.129.16", "100.100.100.200"]:
        assert "elements" in sh(f"{router} get element ip router private '{{ {address} }}'")


def test_sandboxes_cannot_reach_each_other(server: Server) -> None:
    listener, caller = server.create(), server.create()
    listener.spawn("python -m http.server 8000")
    listener.await_port(8000)
    routes = sh(f"nsenter --net={server.directory}/run/router ip route").splitlines()
    aliases = [route.split()[0] for route in routes if " dev s" in route]
    own = listener.out("hostname -I").split()[0]
    assert len(aliases) >= 2 and reaches(listener, own, 8000)
    assert not any(reaches(caller, address, 8000) for address in [own, *aliases])


def test_sandbox_without_internet_resolves_nothing(server: Server, world: World) -> None:
    box = Box(server, Sandbox.create(allow_internet_access=False).sandbox_id)
    for _ in range(2):
        assert not reaches(box, PUBLIC)
        assert box.run("getent hosts leak.example.test").code == 2
        box.pause("stopped")
        box.resume()
    assert "leak.example.test" not in world.queries


# How each is turned on, and off again.
FIREWALLS = {
    "nftables": (
        "nft 'table inet other { chain forward { type filter hook forward priority 0; policy drop; }; }'",
        "nft delete table inet other",
    ),
    "docker": (
        "iptables-nft -N DOCKER-USER; iptables-nft -P FORWARD DROP; iptables-nft -A FORWARD -j DOCKER-USER",
        "iptables-nft -S >/dev/null; nft delete table ip filter",
    ),
    "legacy": ("iptables-legacy -P FORWARD DROP", "iptables-legacy -P FORWARD ACCEPT"),
}


@pytest.fixture
def firewall(server: Server, request: pytest.FixtureRequest) -> Iterator[str]:
    on, off = FIREWALLS[request.param]
    sh(on)
    yield request.param
    sh(off)


@pytest.mark.parametrize("firewall", FIREWALLS, indirect=True)
def test_outbound_works_behind_a_firewall_that_drops_forwarding(
    server: Server, box: Box, firewall: str
) -> None:
    if firewall == "legacy":
        server.restart()
    until(lambda: reaches(box, PUBLIC))
    assert not reaches(box, PRIVATE[0])
    if firewall == "docker":
        assert server.owner in sh("iptables-nft -S DOCKER-USER")
        assert server.owner not in sh("iptables-nft -S FORWARD")


def test_reloading_the_hosts_firewall_opens_nothing_and_is_repaired(server: Server, box: Box) -> None:
    probes = (
        f'for to in {HOST}/8099 {PRIVATE[0]}/80; do timeout 3 bash -c ": </dev/tcp/$to" && echo open; done'
    )
    with socket.create_server(("", 8099)):
        command = box.spawn(f"sleep 1; {probes}; echo tried")
        server.kill()
        sh("nft flush ruleset")
        until(lambda: len(kernel.processes(server.owner, box.id)) == 1)
        server.start()
    assert box.output(command).stdout == b"tried\n"
    sh("nft flush ruleset")
    until(lambda: reaches(box, PUBLIC))

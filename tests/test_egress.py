import re
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import pytest
from e2b import ALL_TRAFFIC, Sandbox

from harness import sh, until
from harness.hosts import Hosts
from harness.server import Box, Refused, Server
from harness.web import Proxy
from harness.world import ALIAS, INNER, NAME, OTHER, PRIVATE, PUBLIC, SECOND, World

HELLO = "hello from outside"


def fetches(box: Box, host: str, options: str = "", scheme: str = "http") -> bool:
    """A denial has to be a refusal, and never a wait."""
    result = box.run(f"curl -sk --max-time 20 {options} {scheme}://{host}/hello")
    assert result.code != 28, host
    return result.stdout.decode() == HELLO


def wgets(box: Box, host: str) -> bool:
    return box.run(f"wget -qO- http://{host}/hello").stdout.decode() == HELLO


def change(box: Box, **fields: Any) -> dict[str, Any]:
    return dict(box.call("PATCH", "network", json=fields))


def denials(box: Box) -> list[str]:
    return [event["detail"] for event in box.call("GET", "events") if event["kind"] == "egress_denied"]


def test_deny_all_sends_no_query_by_any_road(server: Server, world: World) -> None:
    box, asked = server.create(network={"deny": ["*"]}), len(world.queries)
    for options in ["", "use-vc"]:
        assert box.run(f"RES_OPTIONS={options} getent hosts leak.example.test").code == 2
    with world.inside(lambda: socket.socket(type=socket.SOCK_DGRAM)) as outside:
        outside.bind((PUBLIC, 53))
        box.run(f"bash -c 'echo leak >/dev/udp/{PUBLIC}/53'")
        expected = {"dns leak.example.test", f"udp {PUBLIC}:53"}
        until(lambda: expected <= set(denials(box)))
        assert world.queries[asked:] == [] and not box.info()["outbound"]
        change(box, allow=[f"{PUBLIC}:53"])
        box.out(f"bash -c 'echo first >/dev/udp/{PUBLIC}/53'")
        assert outside.recv(99) == b"first\n"


def test_name_behind_an_alias_works_at_once_and_others_fail_fast_through_every_change_of_state(
    server: Server, world: World
) -> None:
    def holds(box: Box) -> bool:
        allowed = [fetches(box, ALIAS), fetches(box, ALIAS, scheme="https")]
        return all(allowed) and not any(fetches(box, host) for host in [NAME, OTHER, SECOND])

    box, asked = server.create(network={"allow": [ALIAS]}), len(world.queries)
    assert holds(box)
    for depth in ["frozen", "hibernated", "stopped"]:
        box.pause(depth)
        assert holds(box), depth
    assert holds(box.fork()[0]) and holds(server.create(template=box.snapshot()))
    worker = server.create(worker={"parent": box.id})
    server.restart()
    assert holds(box) and holds(worker)
    assert set(world.queries[asked:]) == {ALIAS}


def test_policy_holds_after_recovery(hosts: Hosts, world: World) -> None:
    box = hosts.first().create(network={"allow": [NAME]})
    box.save()
    box = hosts.replace(hosts.all[0]).adopt(box)
    assert wgets(box, NAME) and not wgets(box, SECOND) and not wgets(box, OTHER)


def test_rules_by_address_range_port_and_wildcard_change_live(box: Box, world: World) -> None:
    def reached() -> list[bool]:
        plain = [fetches(box, host) for host in [PUBLIC, SECOND, NAME, OTHER]]
        return [*plain, fetches(box, NAME, scheme="https")]

    for rules, expected in [
        ({"allow": [SECOND]}, "-+---"),
        ({"allow": ["203.0.113.0/24"], "deny": [SECOND]}, "+----"),
        ({"deny": ["*:443"]}, "++++-"),
        ({"allow": ["*.example.test:80"], "deny": [OTHER]}, "--+--"),
        ({"allow": [f"{NAME}:400-500"]}, "----+"),
        ({"allow": []}, "+++++"),
    ]:
        change(box, **rules)
        assert reached() == [mark == "+" for mark in expected], rules
    assert f"tcp {PUBLIC}:80" in denials(box)
    assert box.events().count("egress_changed") == 6


def test_connection_that_an_address_allows_outlasts_a_new_name_and_a_restart(
    server: Server, world: World
) -> None:
    box = server.create(network={"allow": [SECOND]})
    with world.inside(lambda: socket.create_server(("", 7000))) as listener:
        box.spawn(f"bash -c 'exec 3<>/dev/tcp/{SECOND}/7000; cat <&3 >&3'")
        with listener.accept()[0] as far:
            change(box, allow=[NAME, SECOND])
            server.restart()
            far.settimeout(30)
            far.sendall(b"echo")
            assert far.recv(99) == b"echo"


@pytest.mark.parametrize("rule", [PUBLIC, NAME])
def test_change_cuts_a_connection_that_is_open(server: Server, world: World, rule: str) -> None:
    box = server.create(network={"allow": [rule]})
    with world.inside(lambda: socket.create_server(("", 7000))) as listener:
        talk = f"exec 3<>/dev/tcp/{rule}/7000; read a <&3; echo $a >&3; read; echo late >&3 && read <&3"
        command = box.spawn(f"bash -c '{talk}'", stdin=True)
        with listener.accept()[0] as far:
            far.sendall(b"the server speaks first\n")
            assert far.recv(99) == b"the server speaks first\n"
            change(box, deny=["*"])
            box.call("POST", f"commands/{command}/input", content=b"\n")
            assert box.output(command).code != 0
            far.setblocking(False)
            arrived = b""
            with suppress(BlockingIOError, ConnectionResetError):
                arrived = far.recv(99)
            assert arrived == b""


def test_allowed_name_opens_no_other_address(server: Server, world: World) -> None:
    box = server.create(network={"allow": [NAME, INNER]})
    assert box.out(f"getent hosts {INNER}").split()[0] == PRIVATE[0]
    assert not fetches(box, INNER) and not fetches(box, INNER, scheme="https")
    assert not fetches(box, NAME, f"--resolve {NAME}:80:{PRIVATE[0]}")
    # The same address serves a name that is not allowed.
    assert not fetches(box, OTHER, f"--resolve {OTHER}:443:{PUBLIC}", "https")
    with world.inside(lambda: socket.create_server((SECOND, 7001))) as thief:
        thief.setblocking(False)
        assert not fetches(box, f"{NAME}:7001", f"--resolve {NAME}:7001:{SECOND}")
        with pytest.raises(BlockingIOError):
            thief.accept()


def test_router_passes_no_ipv6(server: Server) -> None:
    box = server.create(network={"allow": ["::/0"]})
    router = f"nsenter --net={server.directory}/run/router"
    assert sh(f"{router} ip -6 address show scope global; {router} ip -6 route show default") == ""
    assert sh(f"{router} sh -c 'cat /proc/sys/net/ipv6/conf/*/forwarding' | sort -u") == "0\n"
    assert box.run("bash -c ': </dev/tcp/2001:db8::1/80'").stderr.count(b"unreachable")


def test_malformed_rule_is_refused_whole_and_the_old_policy_stays(server: Server, world: World) -> None:
    box = server.create(network={"allow": [SECOND]})
    before = box.call("GET", "network")
    for fields, problem in [
        ({"allow": [PUBLIC, "1.2.3.4/33"]}, r'allow\[1\].*"1.2.3.4/33"'),
        ({"allow": [PUBLIC, f"https://{NAME}"]}, "is a URL"),
        ({"allow": [f"*:{port}" for port in range(1, 258)]}, "at most 256 rules"),
        ({"allow": [PUBLIC], "secrets": {"A": "missing"}}, "was not found"),
        ({"allow": [PUBLIC], "headers": {NAME: {"Host": OTHER}}}, "cannot set the header"),
        ({"allow": [PUBLIC], "proxy": {"address": "no port"}}, "looks like"),
    ]:
        with pytest.raises(Refused, match=problem):
            change(box, **fields)
        with pytest.raises(Refused, match=problem):
            server.create(network=fields)
    assert box.call("GET", "network") == before and len(server.list()) == 1
    assert fetches(box, SECOND) and not fetches(box, PUBLIC)
    shown = server.cli("network", box.id, "--allow", f" {NAME.upper()}.:80, {SECOND}\r").stdout.decode()
    assert f"allow {NAME}:80, allow {SECOND}, deny the rest" in shown


def test_sandbox_does_not_start_if_its_rules_cannot_be_applied(
    another_server: Callable[..., Server], world: World
) -> None:
    server = another_server("--spares=1")
    asleep, awake = server.create(network={"allow": [SECOND]}), server.create(network={"deny": [PUBLIC]})
    asleep.pause("stopped")
    server.restart()
    sh(f"nsenter --net={server.directory}/run/router nft delete table ip policies")
    for attempt in [lambda: server.create(network={"allow": [PUBLIC]}), asleep.resume]:
        with pytest.raises(Refused, match="cannot apply the egress rules"):
            attempt()
    assert sorted(it["state"] for it in server.list()) == ["running", "stopped"]
    assert not wgets(awake, PUBLIC)


def test_operator_sets_a_ceiling_and_opens_private_ranges(
    another_server: Callable[..., Server], world: World
) -> None:
    allowed = f"--egress-allow={NAME},{INNER},{SECOND},172.16.0.0/12"
    server = another_server(allowed, f"--egress-deny={SECOND}:80", "--allow-private=10.9.8.0/24")
    for box in [server.create(), server.create(network={"allow": ["*", OTHER]})]:
        reached = [wgets(box, host) for host in [NAME, INNER, OTHER, SECOND, PRIVATE[1]]]
        assert reached == [True, True, False, False, False]
    assert not wgets(server.create(network={"allow": [NAME]}), INNER)
    for host, outcome in [(NAME, "ready"), (OTHER, "egress rules deny"), (SECOND, "egress rules deny")]:
        recipe = {"name": "built", "dockerfile": f"FROM base\nADD http://{host}/hello /hello"}
        log = server.http.get(f"/api/builds/{server.call('POST', 'builds', json=recipe)['id']}/log")
        assert outcome in log.text.splitlines()[-1]
    refused = server.cli("serve", "--allow-private=127.0.0.0/8", check=False)
    assert b"is no address or range within" in refused.stderr


@pytest.fixture
def proxy(world: World) -> Iterator[Proxy]:
    proxy = world.inside(lambda: Proxy((SECOND, 1080), {NAME: PUBLIC}))
    world.inside(lambda: world.serve(proxy))
    yield proxy
    proxy.shutdown()
    proxy.server_close()


@pytest.mark.parametrize("scheme", ["http", "socks5"])
def test_operators_proxy_carries_all_that_is_allowed(
    another_server: Callable[..., Server], proxy: Proxy, scheme: str
) -> None:
    box = another_server(f"--upstream-proxy={scheme}://me:p%40ss@{SECOND}:1080").create()
    assert wgets(box, NAME) and not wgets(box, PRIVATE[0])
    assert proxy.requests == [("me:p@ss", PUBLIC, 80)]


def test_e2b_fields_for_egress(server: Server, world: World) -> None:
    network: Any = {"allow_out": [NAME, SECOND], "deny_out": [ALL_TRAFFIC]}
    sandbox = Sandbox.create(network=network)
    box = Box(server, sandbox.sandbox_id)
    assert [fetches(box, host) for host in [NAME, SECOND, OTHER]] == [True, True, False]
    shown: Any = sandbox.get_info().network
    assert (shown["allow_out"], shown["deny_out"]) == (network["allow_out"], network["deny_out"])
    sandbox.update_network({"deny_out": [SECOND]})
    assert [fetches(box, host) for host in [SECOND, OTHER]] == [False, True]
    for body, problem in [
        ({"allowOut": [NAME]}, "need ALL_TRAFFIC"),
        ({"denyOut": [NAME]}, "no domain"),
        ({"denyOut": ["x/y"]}, "is none of"),
    ]:
        answer = server.http.put(f"/sandboxes/{box.id}/network", json=body)
        assert answer.status_code == 400 and re.search(problem, answer.text)

    body = {"allowOut": [NAME], "dnsServers": [SECOND], "allow_internet_access": False}
    assert server.http.put(f"/sandboxes/{box.id}/network", json=body).status_code == 204
    with world.inside(lambda: socket.socket(type=socket.SOCK_DGRAM)) as resolver:
        resolver.bind((SECOND, 53))
        box.out(f"bash -c 'echo query >/dev/udp/{SECOND}/53'")
        assert resolver.recv(99) == b"query\n" and not fetches(box, SECOND)


def test_sandboxs_own_proxy_is_used_over_tls_and_its_password_is_never_shown(
    server: Server, world: World, proxy: Proxy
) -> None:
    proxy.secured(world.certificate)
    tls = {"enabled": True, "serverName": NAME, "caCert": world.authority.certificate.read_text()}
    own = {"address": f"{SECOND}:1080", "username": "me", "password": "hunter2", "tls": tls}
    network = {"egressProxy": own, "allowOut": [NAME], "denyOut": [ALL_TRAFFIC]}
    made = server.http.post("/v2/sandboxes", json={"templateID": "base", "network": network})
    box = Box(server, made.json()["sandboxID"])
    assert fetches(box, NAME) and proxy.requests == [("me:hunter2", NAME, 80)]
    shown = server.http.get(f"/sandboxes/{box.id}")
    assert shown.json()["network"]["egressProxy"]["username"] == "me" and "hunter2" not in shown.text
    # It fails closed, and a proxy is no way to a private address.
    for address in [f"{SECOND}:1", f"{PRIVATE[0]}:80", f"127.0.0.1:{server.port}"]:
        change(box, proxy={"address": address})
        assert not fetches(box, NAME)
    change(box, proxy={"address": ""})
    assert fetches(box, NAME) and len(proxy.requests) == 1


def test_name_that_a_sandbox_may_not_resolve_is_not_looked_up_for_it(
    another_server: Callable[..., Server], world: World
) -> None:
    box = another_server("--egress-allow=*.example.test").create(network={"allow": [PUBLIC]})
    asked = len(world.queries)
    assert box.run(f"wget -qO- --header 'Host: leak.example.test' http://{PUBLIC}/hello").code == 1
    until(lambda: f"tcp {PUBLIC}:80 for leak.example.test" in denials(box))
    assert world.queries[asked:] == []

"""What egress rules and the port proxy cost."""

import os
import socketserver
import subprocess
from contextlib import ExitStack
from subprocess import PIPE
from time import perf_counter
from typing import Any

from harness import GIB, MIB, sh, until
from harness.server import Server
from harness.world import NAME, PUBLIC, SECOND, Web, World

from .lifecycle import ROUNDS
from .subjects import Native, expect
from .thin import Thin
from .timing import Samples, Trial, alternate, heading, row

SIZE = 2 * GIB
POLICY = {"allow": [NAME, "*.example.org", f"{SECOND}:7000", "198.51.100.0/24"], "deny": ["*:25"]}
SENDER = f"""
import socket, sys, time
block, began = bytes({MIB}), time.perf_counter()
with socket.create_connection((sys.argv[1], 7000)) as stream:
    for _ in range({SIZE // MIB}):
        stream.sendall(block)
    stream.recv(1)
print(time.perf_counter() - began)"""
ANSWERER = r"""
import socket, threading
def serve(client):
    while client.recv(65536):
        client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n1")
for client, _ in iter(socket.create_server(("127.0.0.1", 8000)).accept, None):
    threading.Thread(target=serve, args=[client]).start()"""


class Sink(socketserver.BaseRequestHandler):
    def handle(self) -> None:
        buffer, left = bytearray(MIB), SIZE
        while left and (count := self.request.recv_into(buffer)):
            left -= count
        self.request.sendall(b".")


def measure_create(native: Native) -> None:
    def trial(network: Any) -> Trial:
        def run() -> float:
            began = perf_counter()
            id = native.http.call("POST", "/api/sandboxes", {"network": network})["id"]
            took = native.echo(id) - began
            native.remove(id)
            return took

        return run

    native.server.cli("secret", "set", "token", "--host", NAME, input=b"value")
    policies = {
        "no policy": {},
        "a policy": POLICY,
        "that and a secret": POLICY | {"secrets": {"A": "token"}},
    }
    results = alternate([trial(it) for it in policies.values()], ROUNDS)
    heading("Create to first output, ms", "Hibernal", "Times as long", "Target", "Failures")
    for name, samples in zip(policies, results, strict=True):
        target = 1.5 if name == "a policy" else ""
        row(name, samples, f"{samples.median / results[0].median:.2f}", target, samples.failures)


def behind_routers(count: int, stack: ExitStack) -> list[str]:
    """Makes a row of namespaces that have no rules, and returns how to run a program in the last."""
    enter: list[str] = []
    for hop in range(count):
        holder = stack.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=PIPE, stdout=PIPE))
        assert holder.stdin and holder.stdout
        os.write(holder.stdin.fileno(), b".")
        holder.stdout.read(1)
        near, far = (f"198.51.100.{4 * hop + end}" for end in [1, 2])
        here, enter = " ".join(enter), ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        sh(f"""{here} sh -ec 'ip link add inward type veth peer name outward netns {holder.pid}
                ip address add {near}/30 dev inward; ip link set inward up; sysctl -qw net.ipv4.ip_forward=1
                ip route add 198.51.100.0/24 via {far}'
            {" ".join(enter)} sh -ec 'ip address add {far}/30 dev outward; ip link set outward up
                ip route add default via {near}'""")
    return enter


def measure_egress(server: Server, world: World, stack: ExitStack) -> None:
    def outside(*enter: str) -> Trial:
        return lambda: float(subprocess.check_output([*enter, "python3", "-c", SENDER, PUBLIC]))

    def inside(network: Any, host: str) -> Trial:
        box = server.create(network=network)
        return lambda: float(box.out(f'python3 -c "$CODE" {host}', env={"CODE": SENDER}))

    world.serve(world.inside(lambda: Web(("", 7000), Sink)))
    plain = {"a sandbox with no policy": inside({}, PUBLIC), "allowed by address": inside(POLICY, SECOND)}
    trials = {
        "a bare veth": outside(),
        "three in a row, with no rules": outside(*behind_routers(2, stack)),
        **plain,
        "allowed by name": inside(POLICY, NAME),
    }
    results = alternate(list(trials.values()), 21)
    heading("One TCP stream of 2 GiB", "Gbit/s", "Of the veth's", "Target", "Failures")
    for name, samples in zip(trials, results, strict=True):
        share, target = results[0].median / samples.median, "80%" if name in plain else ""
        row(name, f"{8 * SIZE / samples.median / 1e9:.1f}", f"{share:.0%}", target, samples.failures)


def measure_proxy(server: Server, stack: ExitStack) -> None:
    box = server.create()
    box.spawn('python3 -c "$CODE"', env={"CODE": ANSWERER})
    box.await_port(8000)
    stack.callback(subprocess.Popen(["python3", "-c", ANSWERER]).kill)
    until(lambda: sh("ss -Hltn sport = 8000"))
    host = {"Host": f"8000-{box.id}.localhost", "Authorization": f"Bearer {server.key}"}
    clients = [Thin(("127.0.0.1", 8000), host), Thin(("127.0.0.1", server.port), host)]
    direct, proxied = results = [Samples(), Samples()]
    for _ in range(2000):
        for client, samples in zip(clients, results, strict=True):
            began = perf_counter()
            expect(client.call("GET", "/"), 1)
            samples.seconds.append(perf_counter() - began)
    heading("A request to a private port, ms", "Direct", "Proxied", "Added", "Target")
    medians = [direct.median, proxied.median, proxied.median - direct.median]
    row("median", *(f"{1000 * it:.2f}" for it in medians), 1)


def measure(world: World, server: Server, stack: ExitStack) -> None:
    measure_create(Native(server))
    measure_egress(server, world, stack)
    measure_proxy(server, stack)

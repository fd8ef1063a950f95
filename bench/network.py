"""What egress rules and the port proxy cost."""

import socketserver
import subprocess
from contextlib import ExitStack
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
        row(name, samples, f"{samples.median / results[0].median:.2f}", 1.5, samples.failures)


def measure_egress(server: Server, world: World) -> None:
    def bare() -> float:
        return float(subprocess.check_output(["python3", "-c", SENDER, PUBLIC]))

    def inside(network: Any, host: str) -> Trial:
        box = server.create(network=network)
        return lambda: float(box.out(f'python3 -c "$CODE" {host}', env={"CODE": SENDER}))

    world.serve(world.inside(lambda: Web(("", 7000), Sink)))
    trials = {
        "a bare veth": bare,
        "a sandbox with no policy": inside({}, PUBLIC),
        "allowed by address": inside(POLICY, SECOND),
        "allowed by name": inside(POLICY, NAME),
    }
    results = alternate(list(trials.values()), 15)
    heading("One TCP stream of 2 GiB", "Gbit/s", "Of the veth's", "Target", "Failures")
    for name, samples in zip(trials, results, strict=True):
        share = results[0].median / samples.median
        row(name, f"{8 * SIZE / samples.median / 1e9:.1f}", f"{share:.0%}", "80%", samples.failures)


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
    measure_egress(server, world)
    measure_proxy(server, stack)

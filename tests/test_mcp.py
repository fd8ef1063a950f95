"""The MCP server, through the official Python client."""

import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import httpx
import httpx2
import pytest
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from harness import BINARY
from harness.hosts import Hosts
from harness.server import Box, Server


class Failed(Exception):
    pass


class Agent:
    def __init__(self, portal: BlockingPortal, client: Client) -> None:
        self.portal, self.client = portal, client

    def __call__(self, tool: str, workspace: str | None = "task", **arguments: Any) -> str:
        arguments |= {"workspace": workspace} if workspace else {}
        result = self.portal.call(self.client.call_tool, tool, arguments)
        text = "\n".join(block.text for block in result.content)
        if result.is_error:
            raise Failed(text)
        return text


@contextmanager
def connected(server: Server, transport: str = "http", mode: str = "auto") -> Iterator[Agent]:
    env = os.environ | {"HIBERNAL_URL": server.url, "HIBERNAL_API_KEY": server.key}
    if transport == "stdio":
        target: Any = StdioServerParameters(command=str(BINARY), args=["mcp"], env=env)
    else:
        http = httpx2.AsyncClient(headers={"Authorization": f"Bearer {server.key}"}, timeout=120)
        target = streamable_http_client(f"{server.url}/mcp", http_client=http)
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(target, mode=mode)) as client,
    ):
        yield Agent(portal, client)


@pytest.fixture
def agent(server: Server) -> Iterator[Agent]:
    with connected(server) as agent:
        agent("open")
        yield agent


@pytest.mark.parametrize("mode", ["auto", "legacy"])
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_agent_edits_and_runs_in_a_workspace_that_it_finds_again(
    server: Server, transport: str, mode: str
) -> None:
    with connected(server, transport, mode) as agent:
        tools = {tool.name: tool for tool in agent.portal.call(agent.client.list_tools).tools}
        assert tools["run"].input_schema["required"] == ["workspace", "command"]
        assert tools["read"].annotations.read_only_hint and tools["rollback"].annotations.destructive_hint
        assert agent("open").startswith("Created workspace task")
        agent("write", path="src/a.py", content="print('語', 1)\n")
        agent("edit", path="src/a.py", old="1", new="2")
        Box(server, "task").pause()
        assert agent("open").startswith("Opened workspace task")
        assert agent("run", command="python src/a.py; exit 3") == "語 2\n[Exit code 3]"
        assert agent("list", depth=2).endswith("\nsrc/\nsrc/a.py 16")
        assert agent("workspaces", None).startswith("task: running")
        with pytest.raises(Failed, match="not found"):
            agent("read", "other", path="a")


def test_snapshot_fork_and_rollback_keep_a_running_server(server: Server, agent: Agent) -> None:
    agent("write", path="page", content="one")
    running = agent("run", command="python -m http.server -b 127.0.0.1 8000; true", wait_seconds=0)
    Box(server, "task").await_port(8000)
    agent("snapshot", name="first")
    assert "Snapshot first" in (opened := agent("open")) and "http.server" in opened
    agent("write", path="page", content="two")
    agent("fork", name="other")
    undo = agent("rollback", to="first").split()[-1].rstrip(".")
    fetch = "curl -s localhost:8000/page"
    assert [agent("run", it, command=fetch) for it in ["task", "other"]] == [
        "one\n[Exit code 0]",
        "two\n[Exit code 0]",
    ]
    agent("rollback", to=undo)

    link = httpx.URL(agent("port_url", port=8000).split()[0])
    assert httpx.get(f"{server.url}/page", headers={"Host": link.host}).status_code in [401, 403]
    assert httpx.get(f"{server.url}/page?{link.query.decode()}", headers={"Host": link.host}).text == "two"
    agent("run", command=re.search(r"kill .*\d", running)[0])
    command = re.search(r'command="(\w+)"', running)[1]
    assert agent("output", command=command, wait_seconds=60).endswith("[Exit code 143]")
    assert "Exit code 7" in agent("run", command=fetch)


def test_long_output_files_and_listings_are_cut_and_can_be_paged(agent: Agent) -> None:
    whole = "".join(f"語{n}\n" for n in range(1, 20_001))
    result = agent("run", command="seq -f 語%g 20000 | tee long")
    assert len(result.encode()) < 17 << 10 and result.endswith("語20000\n[Exit code 0]")
    cut = re.search(r'\n\[\d+ bytes cut.*command="(\w+)", offset=(\d+)', result)
    text, offset = result[: cut.start()].encode(), int(cut[2])
    while more := re.search(
        r"\n?\[For \d+ more bytes, give offset=(\d+)]$",
        page := agent("output", command=cut[1], offset=offset),
    ):
        text, offset = text + page.encode()[: int(more[1]) - offset], int(more[1])
    assert text.decode() + page == whole + "[Exit code 0]"

    read, line = "", 1
    while more := re.search(r"\[For more, give line=(\d+)]$", page := agent("read", path="long", line=line)):
        read, line = read + page[: more.start()], int(more[1])
    assert read + page == whole and line > 1
    assert agent("read", path="long", line=2, count=2) == "語2\n語3\n"
    agent("run", command="mkdir many; cd many; seq -f %040g 600 | xargs touch")
    *first, more = agent("list", path="many").splitlines()[1:]
    assert more == f"[For more, give skip={len(first)}]"
    assert len(set(first + agent("list", path="many", skip=len(first)).splitlines()[1:])) == 600


def test_bad_calls_change_nothing_and_say_why(server: Server, agent: Agent) -> None:
    agent("run", command=r"printf 'a\r\nb\r\na\r\n' >dos; chmod 750 dos; printf 'a\0' >binary")
    for wanted, tool, arguments in [
        ("2 times", "edit", {"path": "dos", "old": "a", "new": "c"}),
        ("is not in", "edit", {"path": "dos", "old": "x", "new": "c"}),
        ("binary", "read", {"path": "binary"}),
        ("line", "read", {"path": "dos", "line": 0}),
        ("missing field `content`", "write", {"path": "dos"}),
        ("unknown field `timeout`", "run", {"command": "rm dos", "timeout": 1}),
        ("not found", "rollback", {"to": "missing"}),
        ("name is in use", "fork", {"name": "task"}),
        ("a b", "open", {"workspace": "a b"}),
    ]:
        with pytest.raises(Failed, match=wanted):
            agent(tool, **arguments)
    agent("edit", path="dos", old="a\nb", new="c\nd")
    assert agent("run", command="stat -c %a dos; cat dos") == "750\nc\r\nd\r\na\r\n[Exit code 0]"
    first, second = (agent("run", command="echo x >>n; wc -l <n", key="once") for _ in range(2))
    assert first == "1\n[Exit code 0]" and second.startswith("[Not run again") and second.endswith(first)
    with ThreadPoolExecutor(4) as pool:
        assert (
            sorted(it[:6] for it in pool.map(agent, ["open"] * 4, ["new"] * 4)) == ["Create"] + ["Opened"] * 3
        )
    assert len(server.list()) == 2


def test_parallel_edits_through_a_link_all_land_and_keep_the_owner(agent: Agent) -> None:
    agent(
        "run",
        command="seq -f '<%g>' 8 >a; chown nobody: a; chmod 640 a; ln -s a link",
        user="root",
        cwd="/tmp",
    )
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: agent("edit", path="/tmp/link", old=f"<{n}>\n", new=f"{n}"), range(1, 9)))
    told = agent("run", command="stat -c '%U %a %F' /tmp/a; cat /tmp/link", user="root")
    assert told == "nobody 640 regular file\n12345678\n[Exit code 0]"


def test_each_tool_needs_the_right_that_the_other_apis_ask_for(
    server: Server, team: Server, agent: Agent
) -> None:
    uses = {
        "open": {},
        "run": {"command": "true"},
        "write": {"path": "a", "content": "a"},
        "read": {"path": "a"},
        "edit": {"path": "a", "old": "a", "new": "b"},
        "list": {},
        "output": {"command": Box(server, "task").spawn("true")},
        "port_url": {"port": 80},
    }
    manages = {"snapshot": {}, "fork": {"name": "a"}, "rollback": {"to": "template"}}
    calls = uses | manages | {"workspaces": {"workspace": None}}
    assert {tool.name for tool in agent.portal.call(agent.client.list_tools).tools} == set(calls)

    def allowed(client: Server) -> set[str]:
        passed, id = set(), Box(server, "task").info()["id"]
        with connected(client) as other:
            for tool, arguments in calls.items():
                try:
                    other(tool, **{"workspace": id} | arguments)
                    passed.add(tool)
                except Failed:
                    pass
        return passed

    def holder(**fields: Any) -> Server:
        return server.with_key(server.call("POST", "keys", json=fields)["key"])

    assert allowed(holder(role="read_only")) == allowed(team) == {"workspaces"}
    assert allowed(holder(sandbox="task", expires_after_seconds=600)) == set(uses)
    assert allowed(server) == set(calls)


def test_first_result_after_a_loss_says_so(hosts: Hosts) -> None:
    with connected(host := hosts.first(), "stdio") as agent:
        agent("open")
        agent("write", path="/workspace/a", content="kept")
        (box := Box(host, "task")).pause("hibernated")
        assert agent("read", path="/workspace/a") == "kept"
        box.pause("stopped")
        host.kill()
        with pytest.raises(Failed, match="cannot reach"):
            agent("run", command="true")
        host.start()
        with pytest.raises(Failed, match=r"^NOTICE: .* processes .* are gone"):
            agent("read", path="/missing")
        assert agent("read", path="/workspace/a") == "kept"
        box.save()
    with connected(hosts.replace(host)) as agent:
        told = agent("read", path="/workspace/a")
        assert re.match(
            r"NOTICE: .* its host was lost\. Files are as of .* processes are gone.*\nkept$", told
        )
        assert agent("read", path="/workspace/a") == "kept"

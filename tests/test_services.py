import pytest

from harness import until
from harness.server import Box, Refused, Server


def declare(box: Box, script: str, name: str = "job") -> None:
    box.call("PUT", f"services/{name}", json={"argv": ["sh", "-c", script]})


def starts(box: Box) -> int:
    return int(box.out("cat starts 2>/dev/null | wc -l"))


def test_service_starts_at_every_boot_and_only_then(server: Server, box: Box) -> None:
    declare(box, "echo >>starts; exec sleep 1000")
    until(lambda: starts(box) == 1)
    for depth in ["frozen", "hibernated"]:
        box.pause(depth)
        box.resume()
    server.restart()
    with_memory, files_only = *box.fork(), *box.fork(memory=False)
    box.pause("stopped")
    for each, count in [(box, 2), (with_memory, 1), (files_only, 2)]:
        until(lambda: each.out("pgrep -c sleep || true") == "1")  # noqa: B023
        assert starts(each) == count


def test_failed_service_is_restarted_without_its_leftovers_and_a_finished_one_is_not(box: Box) -> None:
    declare(box, "echo >>starts; [ $(wc -l <starts) = 3 ] || { sleep 1000 & exit 1; }")
    until(
        lambda: starts(box) == 3 and (box.call("GET", "services/job")["run"]["exit"] or {}).get("code") == 0
    )
    box.pause()
    declare(box, "true", "other")
    assert (starts(box), box.run("pgrep sleep").code) == (3, 1)


def test_cli_manages_services(server: Server, box: Box) -> None:
    def service(*arguments: str) -> str:
        return server.cli("service", *arguments).stdout.decode()

    script = "trap 'echo >>stopped; exit 1' TERM; echo up in $PWD; sleep 1000 & wait"
    service("add", box.id, "web", "--cwd=/workspace", "--", "sh", "-c", script)
    until(lambda: service("logs", box.id, "web") == "up in /workspace\n")
    assert service("ls", box.id).splitlines()[1].split()[:2] == ["web", "running"]
    service("restart", box.id, "web")
    until(lambda: box.out("pgrep -c sleep || true") == "1")
    service("rm", box.id, "web")
    assert (box.out("wc -l </workspace/stopped"), box.run("pgrep sleep").code) == ("2", 1)
    assert box.call("GET", "services") == []


def test_declaration_that_cannot_start_leaves_the_old_one_running(box: Box) -> None:
    declare(box, "exec sleep 1000")
    with pytest.raises(Refused, match="unknown_user"):
        box.call("PUT", "services/job", json={"argv": ["true"], "user": "nobody-here"})
    until(lambda: box.out("pgrep -c sleep || true") == "1")
    assert box.call("GET", "services/job")["argv"][-1] == "exec sleep 1000"

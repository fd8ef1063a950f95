"""The console, in a real browser."""

import re
from collections.abc import Iterator
from pathlib import Path

import pytest
from playwright.sync_api import Browser, Locator, Page, expect

from harness import until
from harness.browser import PATIENCE_MS, chromium, sign_in
from harness.hosts import Hosts
from harness.server import Box, Server

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser() -> Iterator[Browser]:
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser: Browser) -> Iterator[Page]:
    """The console must raise no error, break no policy, and ask no other host."""
    faults: list[object] = []
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda it: it.type != "error" or "Failed to load" in it.text or faults.append(it))
        page.on("request", lambda it: "://127.0.0.1:" in it.url or faults.append(it.url))
        yield page
    assert faults == []


def button(within: Page | Locator, name: str) -> Locator:
    return within.get_by_role("button", name=name, exact=True)


def go(page: Page, link: str) -> None:
    page.get_by_role("link", name=link, exact=True).click()


def test_sign_in_watch_a_state_change_search_and_sign_out(page: Page, team: Server) -> None:
    page.goto(f"{team.url}/console")
    page.get_by_label("API key").fill("e2b_wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The API key is not valid")
    page.keyboard.insert_text(f" export HIBERNAL_API_KEY={team.key} ")
    page.keyboard.press("Enter")
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()

    box, _ = team.create(name="alpha", metadata={"ticket": "PAY-7"}), team.create(name="beta")
    row = page.get_by_role("row").filter(has_text="alpha")
    expect(row).to_contain_text(re.compile(r"running.*\$"))
    row.get_by_role("link").focus()
    box.pause("hibernated")
    expect(row).to_contain_text("hibernated")
    expect(row.get_by_role("link")).to_be_focused()

    # By keyboard alone.
    page.keyboard.type("/pay-")
    expect(page.get_by_role("row")).to_have_count(2)
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="alpha")).to_be_visible()
    expect(page.get_by_role("table", name="Events")).to_contain_text("Hibernated")
    for tab, text in [
        ("Commands", "No commands"),
        ("Snapshots and saves", "No saves"),
        ("Files", "not wake"),
    ]:
        page.get_by_role("link", name=tab).press("Enter")
        expect(page.get_by_role("main")).to_contain_text(text)
    assert box.state()[0] == "hibernated"

    light = page.screenshot(clip={"x": 0, "y": 0, "width": 1, "height": 1})
    button(page, "Dark theme").press("Enter")
    page.reload()
    expect(button(page, "Light theme")).to_be_visible()
    assert page.screenshot(clip={"x": 0, "y": 0, "width": 1, "height": 1}) != light
    button(page, "Sign out").press("Enter")
    expect(page.get_by_label("API key")).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0


def test_diff_fork_roll_back_and_the_recovery_report(page: Page, hosts: Hosts) -> None:
    box = (host := hosts.first()).create(name="work")
    box.out("echo one >/file", env={"HIBERNAL_OP": "first"})
    sign_in(page, host, "sandboxes/work/history")
    button(page, "Snapshot").click()
    page.keyboard.type("good\n")
    expect(page.get_by_role("table", name="Snapshots")).to_contain_text("good")
    box.out("echo two >/file; touch /added")

    button(page, "Diff with good").click()
    changes = page.get_by_role("dialog").get_by_role("listitem")
    expect(changes).to_have_text(["added/added", "modified/file"])
    page.keyboard.press("Escape")
    button(page, "Fork").click()
    fork = Box(host, page.get_by_role("status").get_by_text("Forked as").get_by_role("link").inner_text())
    assert fork.read("/file") == b"two\n"
    button(page, "Roll back to good").click()
    button(page.get_by_role("dialog"), "Roll back").click()
    expect(page.get_by_role("status")).to_contain_text("Rolled back to good")
    assert box.read("/file") == b"one\n"
    expect(page.get_by_role("table", name="Snapshots")).to_contain_text("before a rollback")

    box.out("echo three >/file")
    newest = page.get_by_role("row").filter(has_text=box.save())
    newest.get_by_role("button", name="Fork").click()
    made = until(lambda: {it["id"] for it in host.list()} - {box.id, fork.id})
    assert Box(host, made.pop()).read("/file") == b"three\n"
    go(page, "Commands")
    go(page, "echo one >/file")
    expect(page.get_by_role("main")).to_contain_text("A retry replays it")

    box.spawn("sleep 1234")
    box.save()
    host = hosts.replace(host)
    sign_in(page, host, "sandboxes/work")
    report = page.locator(".banner").filter(has_text="Recovered after its host was lost")
    expect(report).to_contain_text(re.compile("Later writes are lost.*No command was run again.*sleep 1234"))


def test_names_metadata_files_and_output_stay_text(page: Page, team: Server, tmp_path: Path) -> None:
    box = team.create(name="odd", metadata={MARKUP: MARKUP})
    name = f"{MARKUP} 100%+#?&é"
    box.write(f"/workspace/{name}", f"<script>alert(2)</script>{MARKUP}")
    box.run(f"printf '\\033[31m{MARKUP}\\377'")
    sign_in(page, team)
    expect(page.get_by_role("table")).to_contain_text(f"{MARKUP}={MARKUP}")
    go(page, "odd")
    expect(page.get_by_role("img", name=re.compile("^Memory, now"))).to_be_visible()
    expect(page.get_by_role("main")).to_contain_text(f"{MARKUP}={MARKUP}")
    go(page, "Commands")
    page.get_by_role("link", name="printf").click()
    expect(page.get_by_role("region", name="Output")).to_have_text(f"{MARKUP}\ufffd")
    go(page, "Files")
    go(page, name)
    expect(page.get_by_role("region", name="Content")).to_have_text(f"<script>alert(2)</script>{MARKUP}")
    assert page.locator("main img, main script").count() == 0
    with page.expect_download() as download:
        button(page, "Download").click()
    download.value.save_as(tmp_path / "file")
    assert (tmp_path / "file").read_bytes() == box.read(f"/workspace/{name}")


def test_cost_page_finds_the_break_even_and_a_revoked_key_is_signed_out(page: Page, team: Server) -> None:
    made = team.call("POST", "keys", json={"name": "viewer", "role": "read_only"})
    sign_in(page, team.with_key(made["key"]), "cost")
    expect(page.get_by_text("Nothing has been measured yet")).to_be_visible()
    box = team.create(name="forgotten", cpus=2, memory_bytes=4 << 30)
    box.out("true")
    box.pause("stopped")
    page.reload()
    expect(page.get_by_role("table", name="Idle sandboxes")).to_contain_text("forgotten")
    example = {
        "Tasks a month": 20,
        "Active minutes": 10,
        "Idle minutes": 0,
        "Set-up seconds": 90,
        "Disk in": 5,
    }
    for label, value in example.items():
        page.get_by_label(label).fill(str(value))
        page.keyboard.press("Tab")
    expect(page.get_by_role("img", name="Keeping pays from 77 tasks")).to_be_visible()
    expect(page.get_by_role("table", name="Three ways")).to_contain_text("A month$0.91$1.25")

    go(page, "forgotten")
    go(page, "Commands")
    expect(page.get_by_role("main")).to_contain_text("a key that is not read-only")
    team.cli("key", "revoke", "viewer")
    expect(page.get_by_label("API key")).to_be_visible()


def test_page_of_a_sandbox_gets_nothing_from_a_signed_in_console(page: Page, server: Server) -> None:
    box = server.create(public_ports=[8000])
    box.spawn("cd /tmp; echo hello >index.html; python3 -m http.server 8000")
    box.await_port(8000)
    sign_in(page, server)
    assert page.context.cookies() == []
    tries = """async ([origin, id]) => {
        const outcome = (attempt) => Promise.resolve().then(attempt).catch(() => "refused");
        const call = (path, options) => fetch(origin + path, { credentials: "include", ...options });
        await outcome(() => call(`/api/sandboxes/${id}/pause`, { method: "POST", mode: "no-cors" }));
        const frame = Object.assign(document.createElement("iframe"), { src: `${origin}/console` });
        await new Promise((resolve) => document.body.append(Object.assign(frame, { onload: resolve })));
        return Promise.all([
            () => sessionStorage.getItem("hibernal.key") ?? "refused",
            async () => (await call("/api/sandboxes")).text(),
            async () => (await call("/console/main.js", { headers: { "e2b-sandbox-id": id } })).text(),
            () => window.popup.sessionStorage.getItem("hibernal.key"),
        ].map(outcome));
    }"""
    # In a tab that has signed in, since that is the one which has the key.
    sign_in(tab := page.context.new_page(), server)
    by_path = f"{server.url}/api/sandboxes/{box.id}/proxy/8000/"
    for address in [by_path, f"http://8000-{box.id}.localhost:{server.port}/"]:
        tab.goto(address)
        expect(tab.locator("body")).to_have_text("hello")
        with tab.context.expect_page() as opened:
            tab.evaluate(f"void (window.popup = open('{server.url}/console'))")
        opened.value.wait_for_load_state()
        assert tab.evaluate(tries, [server.url, box.id]) == ["refused"] * 4
        assert not any("/console" in frame.url for frame in tab.frames)
    assert box.state()[0] == "running"
    by_header = server.http.get("/console", headers={"e2b-sandbox-id": box.id, "e2b-sandbox-port": "8000"})
    assert by_header.headers["content-security-policy"].startswith("sandbox ")

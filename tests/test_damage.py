"""Stores that are damaged, newer or forged."""

import os
import stat
from collections.abc import Callable
from pathlib import Path

import pytest

from harness.forge import Forge, parse_record, record
from harness.hosts import Hosts
from harness.server import Box, Refused

FILE, DIRECTORY, LINK = stat.S_IFREG | 0o644, stat.S_IFDIR | 0o755, stat.S_IFLNK | 0o777


def commit_of(box: Box, save: str) -> str:
    return f"default/saves/sandbox/{box.id}/{save}"


def two_saves(hosts: Hosts) -> tuple[Box, str, str, str]:
    """A sandbox, its two saves, and the pack that only the second needs."""
    box = hosts.first().create(save_interval_seconds=3600)
    box.out("echo good >/file")
    good, before = box.save(), hosts.bucket.objects("default/packs")
    box.out("head -c 500000 /dev/urandom >/file")
    bad = box.save()
    (pack,) = hosts.bucket.objects("default/packs").keys() - before
    return box, good, bad, pack


@pytest.mark.parametrize("harm", ["corrupt", "delete", "truncate"])
def test_damaged_pack_is_named_and_the_save_before_it_is_offered(hosts: Hosts, harm: str) -> None:
    box, good, bad, pack = two_saves(hosts)
    getattr(hosts.bucket, harm)(pack)
    assert pack in hosts.empty().report("recover", "--rehearse", check=False)["problems"][0]
    box = (host := hosts.replace(hosts.all[0])).adopt(box)
    with pytest.raises(Refused, match=f'{pack} in the store .* "hibernal rollback {box.id} {good}"'):
        box.resume()
    assert box.state()[0] == "archived"
    checked = host.cli("verify", check=False)
    assert checked.returncode != 0 and all(word.encode() in checked.stdout for word in [pack, bad, good])

    host.cli("rollback", box.id, good)
    assert box.read("/file") == b"good\n"
    box.save()
    assert hosts.replace(host).adopt(box).read("/file") == b"good\n"


def test_damaged_commit_is_named_and_recovery_says_which_save_it_took(hosts: Hosts) -> None:
    box, good, bad, _ = two_saves(hosts)
    hosts.bucket.corrupt(commit_of(box, bad))
    recovery = (host := hosts.empty()).cli("recover", check=False)
    assert recovery.returncode != 0 and commit_of(box, bad) in recovery.stderr.decode()
    report = (box := host.adopt(box)).info()["recovery"]
    assert report["save"]["id"] == good and bad in report["detail"] and box.read("/file") == b"good\n"


def test_repair_saves_afresh_what_the_pool_still_has(hosts: Hosts) -> None:
    box, good, bad, _ = two_saves(hosts)
    host, data = hosts.all[0], box.read("/file")
    for pack in hosts.bucket.objects("default/packs"):
        hosts.bucket.delete(pack)
    assert {it["kind"] for it in host.report("verify", check=False)["damaged"]} == {"team", "sandbox"}
    assert all(it["repaired"] for it in host.report("verify", "--repair")["damaged"])
    assert host.report("verify")["damaged"] == [] and not {good, bad} & set(box.history())
    host.cli("gc")
    assert hosts.replace(host).adopt(box).read("/file") == data


def test_damaged_memory_costs_only_the_processes(hosts: Hosts) -> None:
    box = (host := hosts.first()).create()
    box.out("echo mine >/file")
    box.pause("hibernated")
    commit = parse_record(hosts.bucket.read(commit_of(box, box.save())))
    hosts.bucket.delete(f"default/packs/{commit['trees']['memory']['root']['pack']}")
    box = hosts.replace(host).adopt(box)
    assert box.read("/file") == b"mine\n" and box.info()["recovery"]["reason"] == "restore_failed"


def test_newer_format_is_refused_by_name_and_nothing_is_collected(hosts: Hosts) -> None:
    box, _, newer, _ = two_saves(hosts)
    hosts.bucket.write(name := commit_of(box, newer), record({}, version=2))
    complaint = f"{name} in the store has format 2, which needs a newer Hibernal"
    before = hosts.bucket.objects("default")
    for host, command in [(hosts.all[0], "gc"), (hosts.all[0], "verify"), (hosts.empty(), "recover")]:
        assert complaint in host.cli(command, check=False).stderr.decode()
    assert hosts.bucket.objects("default") == before


def forgeries(outside: bytes) -> list[Callable[[Forge], object]]:
    up = b"../" * 12 + outside
    return [
        lambda it: it.name(1, up + b"/escaped", it.file(2, FILE, b"x")),
        lambda it: it.name(1, outside + b"/escaped", it.file(2, FILE, b"x")),
        lambda it: (it.name(1, b"..", it.file(2, DIRECTORY)), it.name(2, b"escaped", it.file(3, FILE))),
        lambda it: (it.name(1, b"a", it.file(2, LINK, target=outside)), it.name(2, b"b", it.file(3, FILE))),
        lambda it: it.name(1, b"link", it.file(2, LINK, b"data for its target", outside + b"/victim")),
        lambda it: it.name(1, b"disk", it.file(2, stat.S_IFBLK | 0o666)),
        lambda it: (it.name(1, b"a", it.file(2, DIRECTORY)), it.name(2, b"loop", 1)),
    ]


def test_forged_tree_leads_nowhere_outside(hosts: Hosts, tmp_path: Path) -> None:
    (victim := tmp_path / "victim").write_text("untouched")
    outside, facts = os.fsencode(tmp_path), victim.stat()
    box, _, save, _ = two_saves(hosts)
    host, commit = hosts.all[0], parse_record(hosts.bucket.read(commit_of(box, save)))

    def start_from(forge: Forge) -> Box:
        commit["trees"]["upper"] = forge.tree()
        hosts.bucket.write(f"default/packs/{forge.id}", forge.pack)
        hosts.bucket.write(commit_of(box, save), record(commit))
        return host.create(template=f"{box.id}@{save}")

    for forgery in forgeries(outside):
        forgery(forge := Forge())
        with pytest.raises(Refused, match=f"packs/{forge.id} in the store is corrupt"):
            start_from(forge)

    # What is well formed is restored, and stays harmless.
    forge = Forge()
    forge.name(1, b"link", forge.file(2, LINK, target=os.fsencode(victim), uid=1000))
    forge.name(1, b"hard", 2)
    forge.xattr(2, b"user.mark", b"x")
    forge.name(1, b"tool", forge.file(3, stat.S_IFREG | 0o4755, b"forged", uid=2**32 - 1))
    forge.xattr(3, b"trusted.overlay.redirect", b"/../victim")
    forge.name(1, b"memory", forge.file(4, stat.S_IFCHR | 0o666))
    assert start_from(forge).out("cat /tool; ls /memory 2>/dev/null; cat /link 2>/dev/null; true") == "forged"
    for upper in (disk / "upper" for disk in host.subvolumes("disks") if (disk / "upper/tool").exists()):
        assert (upper / "tool").stat().st_uid != 0 and (upper / "memory").stat().st_rdev == 0
    assert os.listdir(tmp_path) == ["victim"] and victim.stat() == facts and os.listxattr(victim) == []


def test_links_in_a_sandbox_are_saved_as_links(hosts: Hosts, tmp_path: Path) -> None:
    (tmp_path / "secret").write_text(secret := os.urandom(20).hex())
    box = (host := hosts.first()).create(leave_out=["/out/secret"])
    box.out(f"ln -s {tmp_path} /out; ln -s {tmp_path}/secret /leak; mkfifo /pipe; ln -s /proc/self/mem /mem")
    # Deeper than any path can name.
    box.out(
        """python -S -c 'import os
for _ in range(3000): os.mkdir("deep"); os.chdir("deep")
open("end", "w").write("reached")'""",
        cwd="/",
    )
    box.save()
    assert secret.encode() not in b"".join(map(hosts.bucket.read, hosts.bucket.objects()))
    box = hosts.replace(host).adopt(box)
    assert box.out("readlink /leak; stat -c %F /pipe") == f"{tmp_path}/secret\nfifo"
    walk = 'import os\nfor _ in range(3000): os.chdir("deep")\nprint(open("end").read())'
    assert box.out(f"python -S -c '{walk}'", cwd="/") == "reached"

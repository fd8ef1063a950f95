"""Templates from Dockerfiles."""

import os
from pathlib import Path

import pytest

from harness import sh, until
from harness.hosts import Hosts
from harness.images import PASSWORD, REGISTRY, USER, Image, Registry, tar_of
from harness.server import Refused, Server
from harness.world import NAME, PRIVATE

SERVE = "date +%s%N >/tmp/started; sleep 1; exec python -m http.server --directory /tmp 8000"
READY = "curl -sf localhost:8000/started"


def build(
    server: Server, context: Path, text: str | bytes, *flags: str, name: str = "app", fails: bool = False
) -> str:
    """Returns the log."""
    (context / "Dockerfile").write_bytes(text.encode() if isinstance(text, str) else text)
    done = server.cli("template", "build", name, str(context), *flags, check=False, input=PASSWORD.encode())
    assert (done.returncode, done.stdout.decode()) == ((1, "") if fails else (0, f"{name}\n")), (
        done.stderr.decode()
    )
    return done.stderr.decode()


def test_dockerfile_with_stages_arguments_and_ignored_files_builds(builder: Server, tmp_path: Path) -> None:
    sh(f"""cd {tmp_path}; mkdir -p src/deep secrets; echo a >src/a.py; echo b >src/deep/b.py
        echo c >src/a.pyc
        chmod 755 src/a.py; ln -s a.py src/link; echo key >secrets/key; echo x >'with space'
        tar -czf src.tgz src
        printf 'secrets\\r\\n**/*.pyc\\r\\n' >.dockerignore""")
    dockerfile = f"""
        ARG BASE=base
        FROM $BASE AS unused
        RUN false
        FROM $BASE AS tools
        ARG WORD=default OTHER
        RUN mkdir /out && echo "$WORD-$OTHER" >/out/word && chown 7:8 /out/word
        FROM tools AS more
        RUN curl -sf http://{NAME}/hello >/out/fetched
        FROM ${{BASE}}
        ENV HOME_OF=/srv PATH="/srv/bin:$PATH" QUOTED="a  b"
        WORKDIR $HOME_OF
        WORKDIR app
        COPY --from=more /out/ out/
        COPY . all
        COPY --chown=user --chmod=600 src/*.py mine/
        COPY ["with space", "renamed"]
        ADD src.tgz unpacked
        ADD http://{NAME}/hello ./
        USER user
        RUN ["sh", "-c", "id -un >mine/who"]
        EXPOSE 80
        CMD ["never"]
    """
    log = build(builder, tmp_path, dockerfile, "--build-arg=OTHER=given")
    assert "[line 23] CMD" in log and "no effect" in log
    box = builder.create(template="app")
    assert (
        box.out('echo "$(id -un) $PWD $QUOTED ${WORD:-gone} ${PATH%%/sbin*}"')
        == "user /srv/app a  b gone /srv/bin:/usr/local"
    )
    assert box.out("cat out/word mine/who renamed hello out/fetched").split("\n") == [
        "default-given",
        "user",
        "x",
        "hello from outsidehello from outside",
    ]
    assert box.out("cd all; find . ! -type d | sort").split("\n") == [
        *(
            "./.dockerignore",
            "./Dockerfile",
            "./src.tgz",
            "./src/a.py",
            "./src/deep/b.py",
            "./src/link",
            "./with space",
        )
    ]
    assert box.out(
        "stat -c '%a %u:%g' out/word all/src/a.py mine/a.py unpacked/src/a.pyc; readlink all/src/link"
    ).split("\n") == [*("644 7:8", "755 0:0", "600 1000:1000", "644 0:0", "a.py")]
    build(builder, tmp_path, dockerfile, "--target=tools", name="app:tools")
    assert builder.create(template="app:tools").read("/out/word") == b"default-\n"


def test_what_a_step_deletes_replaces_and_renames_stays_so(builder: Server, tmp_path: Path) -> None:
    steps = [
        "mkdir -p /t/gone /t/opaque /t/moved/sub /t/kept /t/to-file; cd /t; "
        "touch gone/a opaque/a moved/sub/a kept/a kept/b to-directory",
        "cd /t; rm -r gone opaque kept/a to-*; "
        "mkdir opaque to-directory; touch opaque/b to-file; mv moved renamed",
        "cd /t; chown 3:4 kept; chmod 2750 kept; ln kept/b linked; chmod 4755 linked",
    ]
    build(builder, tmp_path, "FROM base\n" + "".join(f"RUN {step}\n" for step in steps))
    box = builder.create(template="app")
    assert box.out("cd /t; find . -mindepth 1 -printf '%P %y\\n' | sort", user="root").split("\n") == [
        *(
            "kept d",
            "kept/b f",
            "linked f",
            "opaque d",
            "opaque/b f",
            "renamed d",
            "renamed/sub d",
            "renamed/sub/a f",
        ),
        *("to-directory d", "to-file f"),
    ]
    assert box.out("stat -c '%a %u:%g %h' /t/kept /t/linked") == "2750 3:4 1\n4755 0:0 2"
    box.out("rm -r /t/opaque; echo new >/t/renamed/new", user="root")
    changes = [(change["path"], change["kind"]) for change in box.call("GET", "diff")["changes"]]
    assert changes == [("/t/opaque", "deleted"), ("/t/renamed/new", "added")]


def test_step_is_run_again_only_when_what_it_depends_on_has_changed(builder: Server, tmp_path: Path) -> None:
    stamp = "cat /proc/sys/kernel/random/uuid >"
    dockerfile = f"FROM base\nCOPY needs /\nRUN {stamp}/first\nARG V\nCOPY code /\nRUN {stamp}/second\n"

    def stamps(*flags: str, **files: str) -> list[str]:
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        build(builder, tmp_path, dockerfile, *flags)
        return builder.create(template="app").out("cat /first /second").split()

    def same(one: list[str], other: list[str]) -> list[bool]:
        return [a == b for a, b in zip(one, other, strict=True)]

    first, listed = stamps(needs="1", code="1"), builder.call("GET", "templates")
    os.utime(tmp_path / "needs", (0, 0))
    assert stamps(unrelated="1") == first and builder.call("GET", "templates") == listed
    assert same(first, stamps("--build-arg=V=1")) == [True, False]
    assert same(first, stamps(code="2")) == [True, False]
    assert same(first, stamps(needs="2")) == [False, False]
    builder.restart()
    assert stamps(needs="1", code="1") == first
    assert same(first, stamps("--no-cache")) == [False, False]


def test_replaced_template_stays_with_the_sandboxes_that_have_it(builder: Server, tmp_path: Path) -> None:
    build(builder, tmp_path, "FROM base\nRUN echo 1 >/version\nENV V=1")
    (old := builder.create(template="app")).pause("hibernated")
    build(builder, tmp_path, "FROM base\nRUN echo 2 >/version\nENV V=2")
    builder.cli("template", "prune")
    assert [box.out("echo $V $(cat /version)") for box in [old, builder.create(template="app")]] == [
        "1 1",
        "2 2",
    ]
    builder.cli("template", "rm", "app")
    old.call("POST", "reset")
    assert old.out("echo $V $(cat /version)") == "1 1"


def test_failed_build_names_its_step_shows_its_output_and_replaces_nothing(
    builder: Server, tmp_path: Path
) -> None:
    build(builder, tmp_path, "FROM base\nRUN touch /good")
    (tmp_path / "out").symlink_to("/etc/shadow")
    for step, phrases in [
        ("RUN echo first; echo $((6 * 7)) >&2; exit 3", ["[line 2] RUN echo first", "code 3\n  first\n  42"]),
        ("COPY missing /", ["[line 2] COPY", '"missing" is not in the source']),
        ("COPY ../../../../etc/hostname /", ["is not in the source"]),
        ("COPY out /link\nRUN test -s /link -a ! -L /link", ["[line 3]", "code 1"]),
        ("COPY absent* none /", ['"none" is not in the source']),
        ("USER nobody-at-all\nRUN true", ["[line 3]", "no user"]),
        (f"ADD http://{PRIVATE[0]}/hello /", ["private address"]),
        ("RUN --mount=type=cache,target=/x true", ["line 2", "RUN --mount", "hibernal template import"]),
        ("ONBUILD RUN true", ["ONBUILD"]),
        ("FETCH it", ["FETCH"]),
    ]:
        log = build(builder, tmp_path, f"FROM base\n{step}\n", fails=True)
        assert all(phrase in log[log.rindex("hibernal: ") :] for phrase in phrases), log
    assert "UTF-8" in build(builder, tmp_path, "FROM base\n".encode("utf-16"), fails=True)
    assert "oops" in build(builder, tmp_path, "FROM base", "--start=echo oops; exit 1", fails=True)
    assert b"oops" in builder.cli("template", "logs", "app", check=False).stdout
    builder.create(template="app").out("test -e /good")


def test_dockerfile_from_windows_builds_like_a_clean_one(builder: Server, tmp_path: Path) -> None:
    clean = "FROM base\nENV A=1\nRUN echo $A \\\n  # and\n  && echo $A >/file\nWORKDIR /w\n"
    assert "cached" not in build(builder, tmp_path, clean.replace("\n", "\r\n").encode("utf-8-sig"))
    assert builder.create(template="app").out("echo $A $PWD $(cat /file)") == "1 /w 1"
    assert build(builder, tmp_path, clean).count("cached") == 2


def test_image_in_from_is_pulled_once_and_scratch_is_empty(
    builder: Server, registry: Registry, tiny_root: Path, tmp_path: Path
) -> None:
    reference = registry.push("tiny", Image([tar_of(tiny_root)], {"Env": ["FROM_IMAGE=yes"]}))
    dockerfile = f"FROM {reference}\nRUN echo $FROM_IMAGE >/said\n"
    dockerfile += "FROM scratch\nCOPY --from=0 /bin /bin\nCOPY --from=0 /said /"
    assert "credentials" in build(
        builder, tmp_path, dockerfile, f"--username={USER}", "--registry=other", fails=True
    )
    build(builder, tmp_path, dockerfile, f"--username={USER}", f"--registry={REGISTRY}")
    registry.close()
    build(builder, tmp_path, dockerfile)
    assert builder.create(template="app").out("cat /said; echo $FROM_IMAGE; ls /").split() == [
        *("yes", "bin", "dev", "etc", "proc", "said", "sys", "tmp")
    ]
    assert "cannot reach" in build(builder, tmp_path, dockerfile, "--pull", fails=True)


def test_start_command_is_up_in_every_new_sandbox(builder: Server, tmp_path: Path) -> None:
    build(builder, tmp_path, "FROM base", f"--start={SERVE}", f"--ready={READY}")
    one, other = (builder.create(template="app") for _ in range(2))
    started = one.out(READY)
    assert other.out(READY) == started and one.info()["recovery"] is None
    # A boot starts it afresh, and commands wait until it is ready.
    one.pause("stopped")
    assert one.out(READY) > started
    builder.cli("template", "prune")
    again = builder.create(template="app", outbound=False).out(READY)
    assert again > started and builder.create(template="app", outbound=False).out(READY) == again


def test_built_templates_and_their_tags_are_recovered(hosts: Hosts, tmp_path: Path) -> None:
    host = hosts.first()
    start = ["--start=sleep 1; touch /tmp/up; sleep 1000", "--ready=test -e /tmp/up"]
    build(host, tmp_path, "FROM base\nRUN rm -r /play/a; echo built >/play/new\n", *start, name="app:1")
    host.cli("template", "tag", "app:1", "default", "stable")
    (box := host.create(template="app")).write("/play/own", b"own")
    box.save()
    host.settle()
    host = hosts.replace(host)
    assert [(it["name"], it["tag"]) for it in host.call("GET", "templates")][:3] == [
        ("app", tag) for tag in ["1", "default", "stable"]
    ]
    assert host.create(template="app:stable").out("ls /tmp /play; cat /play/new").split() == [
        "/play:",
        "b",
        "new",
        "/tmp:",
        "up",
        "built",
    ]
    assert host.adopt(box).out("cat /play/new /play/own") == "built\nown"


def test_build_that_is_cancelled_or_cut_by_a_crash_leaves_nothing(builder: Server) -> None:
    def start() -> str:
        id = builder.call(
            "POST", "builds", json={"name": "app", "dockerfile": "FROM base\nRUN echo on; sleep 1000"}
        )["id"]
        with builder.http.stream("GET", f"/api/builds/{id}/log") as log:
            next(line for line in log.iter_lines() if '"text":"on"' in line)
        return str(id)

    assert "cancelled" in builder.call("DELETE", f"builds/{start()}")["error"]
    cut = start()
    builder.restart()
    assert "server stopped" in builder.call("GET", f"builds/{cut}")["error"]
    until(lambda: "sleep 1000" not in sh("ps -e -o args="))
    with pytest.raises(Refused, match="not_found"):
        builder.create(template="app")


def test_stage_inherits_arguments_and_a_wildcard_may_match_nothing(builder: Server, tmp_path: Path) -> None:
    (tmp_path / "package.json").touch()
    dockerfile = f"""FROM base AS parent
        ARG WORD=inherited
        RUN rm /etc/resolv.conf
        FROM parent
        COPY package.json yarn.lock* /app/
        RUN curl -sf http://{NAME}/hello >/app/$WORD"""
    build(builder, tmp_path, dockerfile)
    assert builder.create(template="app").out("ls /app").split() == ["inherited", "package.json"]


def test_step_that_never_ends_is_ended(builder: Server, tmp_path: Path) -> None:
    with builder.running_with("--step-timeout=1s"):
        assert "--step-timeout" in build(builder, tmp_path, "FROM base\nRUN sleep 1000", fails=True)


def test_long_chain_of_stages_builds(builder: Server, tmp_path: Path) -> None:
    stages = "".join(f"FROM s{index} AS s{index + 1}\nENV DEPTH=x$DEPTH\n" for index in range(400))
    (tmp_path / "Dockerfile").write_text(f"FROM base AS s0\n{stages}")
    builder.cli("template", "build", "deep", str(tmp_path))
    assert builder.create(template="deep").out("echo ${#DEPTH}") == "400"

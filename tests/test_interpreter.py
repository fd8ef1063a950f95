"""The template code-interpreter-v1, through the code interpreter SDKs of E2B and OpenSandbox."""

import base64
from collections.abc import Iterator

import pytest
from code_interpreter.sync.code_interpreter import CodeInterpreterSync
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from opensandbox import SandboxSync
from opensandbox.exceptions import SandboxApiException
from opensandbox.models.execd_sync import ExecutionHandlersSync

from harness.server import Box, Server

TEMPLATE = "code-interpreter-v1"
DRAW = "import random, numpy; print(random.random(), numpy.random.random())"
SHOW = {
    "python": "import os; print(os.environ.get('{0}', ''))",
    "bash": 'echo "${0}"',
    "javascript": "console.log(process.env.{0} ?? '')",
}


@pytest.fixture(scope="module")
def built(shared_server: Server) -> Iterator[None]:
    """The first create builds it."""
    assert TEMPLATE not in shared_server.cli("template", "ls").stdout.decode()
    Sandbox.create().kill()
    yield
    shared_server.cli("template", "rm", TEMPLATE)
    shared_server.cli("template", "prune")


@pytest.fixture
def interpreter(built: None, server: Server) -> Sandbox:
    return Sandbox.create(envs={"COLOUR": "it's red"})


def printed(sandbox: Sandbox, code: str, language: str = "python", **envs: str) -> str:
    execution = sandbox.run_code(code, language=language, envs=envs)
    assert (execution.error, execution.logs.stderr) == (None, [])
    return "".join(execution.logs.stdout).strip()


def test_dataframe_loaded_before_hibernation_is_plotted_after_it(
    server: Server, interpreter: Sandbox
) -> None:
    interpreter.files.write("sales.csv", "month,sold\n1,2.5\n2,\n3,4\n")
    loaded = interpreter.run_code("import pandas; sales = pandas.read_csv('sales.csv'); sales")
    (table,) = loaded.results
    assert table.data == {"month": [1, 2, 3], "sold": [2.5, None, 4]}
    assert table.is_main_result and "<table" in table.html and loaded.execution_count == 1
    interpreter.files.remove("sales.csv")

    box = Box(server, interpreter.sandbox_id)
    box.pause("hibernated")
    box.resume()
    (plot,) = interpreter.run_code("sales.plot(x='month');").results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG") and not plot.is_main_result


def test_fork_keeps_the_variables_of_every_language_and_learns_its_own_id(interpreter: Sandbox) -> None:
    cells = {
        "python": ("kept = 41", "kept += 1; print(kept)"),
        "bash": ("kept=41", "echo $((++kept))"),
        "javascript": ("let kept = 41", "console.log(++kept)"),
    }
    for language, (define, _) in cells.items():
        printed(interpreter, define, language)
    printed(interpreter, "import os; os.environ['COLOUR'] = 'blue'")
    (fork,) = interpreter.fork()
    for sandbox in [fork, interpreter]:
        for language, (_, increment) in cells.items():
            assert printed(sandbox, increment, language) == "42"
            assert printed(sandbox, SHOW[language].format("E2B_SANDBOX_ID"), language) == sandbox.sandbox_id
        assert printed(sandbox, SHOW["python"].format("COLOUR")) == "blue"


def test_new_sandbox_is_seeded_afresh_and_a_users_seed_survives(server: Server, interpreter: Sandbox) -> None:
    draw = f"{DRAW}; import ssl; print(ssl.RAND_bytes(8).hex())"
    assert len({*printed(interpreter, draw).split(), *printed(Sandbox.create(), draw).split()}) == 6

    seed = "random.seed(7); numpy.random.seed(7)"
    expected = printed(interpreter, f"{seed}; {DRAW}; {seed}")
    (fork,) = interpreter.fork()
    box = Box(server, interpreter.sandbox_id)
    box.pause("hibernated")
    box.resume()
    assert [printed(interpreter, DRAW), printed(fork, DRAW)] == [expected, expected]


def test_bash_and_javascript_give_output_results_and_errors(interpreter: Sandbox) -> None:
    failed = interpreter.run_code("cd /etc\ncat <<END\n\tit's $PWD!\nEND\necho no >&2; cat; (exit 3)", "bash")
    assert (failed.logs.stdout, failed.logs.stderr) == (["\tit's /etc!\n"], ["no\n"])
    assert (failed.error.value, printed(interpreter, "pwd", "bash")) == ("3", "/etc")
    assert interpreter.run_code("exit 4", "bash").error.value == "4"
    assert printed(interpreter, "pwd", "bash") == "/home/user"

    cell = """import { basename as base } from "node:path"
        const text = await Promise.resolve("import x from 'y'");
        [base("/a/b"), require("os").EOL, text]"""
    for _ in range(2):
        assert interpreter.run_code(cell, "js").text == """[ 'b', '\\n', "import x from 'y'" ]"""
    error = interpreter.run_code("\nnull.field", "javascript").error
    assert error.name == "TypeError" and "cell-3:2" in error.traceback
    with pytest.raises(SandboxException, match="400.*no kernel for 'r'"):
        interpreter.run_code("1", "r")


def test_contexts_are_separate_and_can_be_restarted_and_removed(interpreter: Sandbox) -> None:
    context = interpreter.create_code_context(cwd="/tmp")
    listed = [(each.language, each.cwd) for each in interpreter.list_code_contexts()]
    assert listed == [("python", "/home/user"), ("python", "/tmp")]
    assert interpreter.run_code("import os; here = os.getcwd(); here", context=context).text == "/tmp"
    assert interpreter.run_code("here").error.name == "NameError"

    interpreter.restart_code_context(context)
    assert interpreter.run_code("here", context=context).error.name == "NameError"
    interpreter.remove_code_context(context)
    assert len(interpreter.list_code_contexts()) == 1
    with pytest.raises(NotFoundException):
        interpreter.run_code("1", context=context)
    with pytest.raises(SandboxException, match="400.*no such directory"):
        interpreter.create_code_context(cwd="/missing")


def test_error_has_a_traceback_and_a_dead_kernel_is_replaced(interpreter: Sandbox) -> None:
    execution = interpreter.run_code("def divide(by):\n    return 1 / by\nprint('before')\ndivide(0)")
    error = execution.error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return 1 / by" in error.traceback and "\x1b" not in error.traceback
    assert "".join(execution.logs.stdout) == "before\n"

    error = interpreter.run_code("import os; os._exit(3)").error
    assert error.name == "KernelDied" and "status 3" in error.value
    assert printed(interpreter, "print('divide' in dir())") == "False"


def test_timeout_interrupts_the_cell_and_keeps_the_context(interpreter: Sandbox) -> None:
    for language, define, endless, show in [
        ("python", "kept = 1", "while True: pass", "print(kept)"),
        ("python", "kept = 1", "import asyncio; await asyncio.sleep(999)", "print(kept)"),
        ("bash", "kept=1", "while :; do sleep 999; done; kept=2", "echo $kept"),
        ("javascript", "let kept = 1", "await null; for (;;);", "console.log(kept)"),
        ("javascript", "let kept = 1", "await new Promise(() => {})", "console.log(kept)"),
    ]:
        printed(interpreter, define, language)
        with pytest.raises(TimeoutException):
            interpreter.run_code(endless, language, envs={"COLOUR": "green"}, timeout=0.5)
        assert printed(interpreter, show, language) == "1"
        assert printed(interpreter, SHOW[language].format("COLOUR"), language) == "it's red"


def test_sandboxs_variables_last_and_an_executions_do_not(interpreter: Sandbox) -> None:
    for language, show in SHOW.items():
        both = f"{show.format('COLOUR')}\n{show.format('ONCE')}"
        assert printed(interpreter, both, language, COLOUR="$green", ONCE="a\n'b") == "$green\na\n'b"
        assert printed(interpreter, both, language) == "it's red"


def test_opensandbox_contexts_keep_their_variables_and_can_be_interrupted(
    built: None, server: Server
) -> None:
    entrypoint = ["/opt/opensandbox/code-interpreter.sh"]
    sandbox = SandboxSync.create("opensandbox/code-interpreter:v1.0.2", entrypoint=entrypoint)
    codes = CodeInterpreterSync.create(sandbox).codes
    context = codes.create_context("python")
    done = codes.run("x = 6; print('語'); x * 7", context=context)
    assert (done.logs.stdout[0].text.strip(), done.result[0].text, done.execution_count) == ("語", "42", 1)
    assert done.complete and codes.run("x").error.name == "NameError"
    assert codes.run("echo $((6 * 7))", language="bash").logs.stdout[0].text.strip() == "42"

    stop = ExecutionHandlersSync(on_stdout=lambda _: codes.interrupt(context.id))
    stopped = codes.run(
        "import time; print(end='a', flush=True); time.sleep(999)", context=context, handlers=stop
    )
    assert (stopped.id, stopped.error.name) == (context.id, "KeyboardInterrupt")
    assert codes.run("x", context=context).result[0].text == "6"
    assert codes.get_context(context.id) in codes.list_contexts("python")
    codes.delete_context(context.id)
    with pytest.raises(SandboxApiException, match=context.id):
        codes.get_context(context.id)
    codes.delete_contexts("bash")
    assert (len(codes.list_contexts("python")), codes.list_contexts("bash")) == (1, [])
    for language, wanted in [("java", "no kernel for 'java'"), ("python", "no interpreter runs")]:
        with pytest.raises(SandboxApiException, match=wanted):
            codes.create_context(language)
        codes = CodeInterpreterSync.create(SandboxSync.create("base"), skip_health_check=True).codes

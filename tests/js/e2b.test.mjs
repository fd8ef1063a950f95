// Run by test_js_sdk.py, which starts the server and points the SDK at it.
import assert from "node:assert/strict";
import { test } from "node:test";
import { CommandExitError, Sandbox, TimeoutError } from "e2b";

assert.match(process.env.E2B_API_URL, /^http:\/\/127\.0\.0\.1:/);

test("work and processes survive a pause", async () => {
  const sandbox = await Sandbox.create({ envs: { TASK: "js" } });
  await sandbox.files.write("/workspace/notes", "kept");
  const waiting = await sandbox.commands.run("read line; echo $TASK $line", { background: true, stdin: true });
  await waiting.disconnect();
  assert.equal(await sandbox.pause(), true);
  assert.equal(await sandbox.isRunning(), false);
  assert.equal((await Sandbox.getInfo(sandbox.sandboxId)).state, "paused");

  const again = await Sandbox.connect(sandbox.sandboxId);
  assert.equal(await again.files.read("/workspace/notes"), "kept");
  const handle = await again.commands.connect(waiting.pid);
  await again.commands.sendStdin(waiting.pid, "done\n");
  assert.equal((await handle.wait()).stdout, "js done\n");
  await again.kill();
  assert.equal(await again.isRunning(), false);
});

test("commands report exact output, failures and timeouts", async () => {
  const { commands } = await Sandbox.create();
  assert.equal((await commands.run(`python -c 'print("語" * 100000, end="")'`)).stdout, "語".repeat(100000));
  await assert.rejects(
    commands.run("echo oops >&2; exit 3"),
    (error) => error instanceof CommandExitError && error.exitCode === 3 && error.stderr === "oops\n",
  );
  await assert.rejects(commands.run("sleep 300", { timeoutMs: 500 }), TimeoutError);
  const sleeper = await commands.run("sleep 300", { background: true });
  assert.ok((await commands.list()).some(({ pid }) => pid === sleeper.pid));
  assert.equal(await sleeper.kill(), true);
  await assert.rejects(sleeper.wait(), CommandExitError);
});

test("a terminal has the size that it was given", async () => {
  const { pty } = await Sandbox.create();
  const chunks = [];
  const terminal = await pty.create({ cols: 91, rows: 17, onData: (data) => void chunks.push(data) });
  await pty.sendInput(terminal.pid, new TextEncoder().encode("stty size; exit\n"));
  await terminal.wait();
  assert.match(Buffer.concat(chunks).toString(), /17 91/);
});

test("files, watches and signed URLs", async () => {
  const sandbox = await Sandbox.create();
  const names = ["a b+c", "back\\slash", 'quo"te', "日本語"];
  await sandbox.files.write(names.map((name) => ({ path: `many/${name}`, data: name })));
  assert.deepEqual((await sandbox.files.list("many")).map(({ name }) => name), names);
  assert.equal(await (await fetch(await sandbox.downloadUrl("many/a b+c"))).text(), "a b+c");

  let notice;
  const noticed = new Promise((resolve) => (notice = resolve));
  const watch = await sandbox.files.watchDir("/home/user", notice);
  const form = new FormData();
  form.append("file", new Blob(["uploaded"]), "by-url");
  assert.equal((await fetch(await sandbox.uploadUrl(), { method: "POST", body: form })).status, 200);
  assert.equal((await noticed).name, "by-url");
  await watch.stop();
  assert.equal(await sandbox.files.read("by-url"), "uploaded");
});

test("lists filter by metadata and come in pages", async () => {
  const metadata = { "a key": "x&y=z 100%+" };
  const made = [];
  for (let count = 0; count < 3; count++) made.unshift((await Sandbox.create({ metadata })).sandboxId);
  const pages = Sandbox.list({ query: { metadata }, limit: 2 });
  const found = [await pages.nextItems(), await pages.nextItems()];
  assert.deepEqual(found.map((page) => page.map(({ sandboxId }) => sandboxId)), [made.slice(0, 2), made.slice(2)]);
  assert.equal(pages.hasNext, false);
});

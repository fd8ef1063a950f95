// Run by test_js_sdk.py, which starts the server and points the SDK at it.
import assert from "node:assert/strict";
import { test } from "node:test";
import { Sandbox, SandboxManager } from "@alibaba-group/opensandbox";

assert.match(process.env.OPEN_SANDBOX_DOMAIN, /^http:\/\/127\.0\.0\.1:/);

const texts = (messages) => messages.map((message) => message.text);

test("files, sessions and background commands survive a pause", async () => {
  const sandbox = await Sandbox.create({ image: "base", env: { TASK: "js" }, metadata: { by: "js" } });
  await sandbox.files.writeFiles([{ path: "/tmp/a/語", data: "kept", mode: 600 }]);
  const session = await sandbox.commands.createSession({ workingDirectory: "/tmp" });
  await sandbox.commands.runInSession(session, "cd a; export WORD=done; mkfifo go");
  const waiting = await sandbox.commands.run("echo $TASK $(cat /tmp/a/go)", { background: true });
  await sandbox.pause();
  const manager = SandboxManager.create();
  const { items } = await manager.listSandboxInfos({ states: ["Paused"], metadata: { by: "js" } });
  assert.deepEqual(items.map((item) => item.id), [sandbox.id]);

  const again = await sandbox.resume();
  assert.equal(await again.files.readFile("/tmp/a/語"), "kept");
  assert.equal((await again.files.getFileInfo(["/tmp/a/語"]))["/tmp/a/語"].mode, 600);
  await again.commands.runInSession(session, "echo $WORD >go");
  for (let tries = 0; tries < 1000 && (await again.commands.getCommandStatus(waiting.id)).running; tries++);
  assert.equal((await again.commands.getBackgroundCommandLogs(waiting.id)).content, "js done\n");
  await again.kill();
  await assert.rejects(again.getInfo(), (error) => error.statusCode === 404);
  await Promise.all([sandbox, again, manager].map((client) => client.close()));
});

test("commands report lines and failures, and the policy can change", async () => {
  const sandbox = await Sandbox.create({ image: "base", networkPolicy: { defaultAction: "deny" } });
  const failed = await sandbox.commands.run(`python -c 'print("語" * 100000)'; echo oops >&2; exit 3`);
  assert.deepEqual([texts(failed.logs.stdout), texts(failed.logs.stderr)], [["語".repeat(100000)], ["oops"]]);
  assert.equal(failed.exitCode, 3);
  const rules = [{ action: "allow", target: "*.example.test" }];
  await sandbox.patchEgressRules(rules);
  assert.deepEqual(await sandbox.getEgressPolicy(), { defaultAction: "deny", egress: rules });
  assert.equal((await sandbox.getMetrics()).memoryTotalMiB, 2048);
  await sandbox.close();
});

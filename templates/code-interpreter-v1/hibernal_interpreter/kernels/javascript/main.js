// The JavaScript kernel's main thread, which runs the cells.
"use strict";

const fs = require("node:fs");
const inspector = require("node:inspector");
const Module = require("node:module");
const path = require("node:path");
const util = require("node:util");
const { Worker } = require("node:worker_threads");
const imports = require("./imports");

const MAX_BACKLOG = 256;
const INTERRUPTED = { ename: "Interrupted", evalue: "the cell was interrupted", traceback: [] };

const connection = JSON.parse(fs.readFileSync(process.argv.pop()));
// How many pieces of output the other thread has yet to publish.
const backlog = new Int32Array(new SharedArrayBuffer(4));
const jupyter = new Worker(path.join(__dirname, "jupyter.js"), { workerData: { connection, backlog } });
const debug = new inspector.Session();
let endCell = null;

function print(stream, text) {
  Atomics.wait(backlog, 0, MAX_BACKLOG, 1000);
  Atomics.add(backlog, 0, 1);
  jupyter.postMessage({ stream, text });
}

function capture(stream) {
  const decoder = new util.TextDecoder();
  process[stream].write = (chunk, ...rest) => {
    print(stream, typeof chunk === "string" ? chunk : decoder.decode(chunk, { stream: true }));
    if (typeof rest.at(-1) === "function") process.nextTick(rest.at(-1));
    return true;
  };
}

// Cells load modules as a file in the context's directory would, and also find those of `npm install -g`.
function provideLoaders() {
  const file = path.resolve("cell.js");
  const cell = new Module(file);
  cell.filename = file;
  cell.paths = [...Module._nodeModulePaths(process.cwd()), "/usr/local/lib/node_modules"];
  cell._compile("Object.assign(globalThis, { require, __import: (name, how) => import(name, how) });", file);
}

// The inspector hands out references to objects; this gets the value itself.
function dereference({ objectId, unserializableValue, value }) {
  debug.post("Runtime.evaluate", { expression: "globalThis", objectGroup: "cell" }, (_, { result }) =>
    debug.post("Runtime.callFunctionOn", {
      objectId: result.objectId,
      functionDeclaration: "function (value) { this.__value = value; }",
      arguments: [{ objectId, unserializableValue, value }],
    }),
  );
  const found = globalThis.__value;
  delete globalThis.__value;
  debug.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  return found;
}

function describe(thrown) {
  if (!(thrown instanceof Error)) return { ename: "Error", evalue: util.format("%s", thrown), traceback: [] };
  const lines = String(thrown.stack).split("\n");
  const ours = lines.findIndex((line) => /^\s+at .*node:inspector/.test(line));
  const traceback = ours < 0 ? lines : lines.slice(0, ours);
  return { ename: String(thrown.name), evalue: String(thrown.message), traceback };
}

function outcome({ result, exceptionDetails }) {
  try {
    if (exceptionDetails) return { error: describe(dereference(exceptionDetails.exception)) };
    const value = dereference(result);
    return value === undefined ? {} : { text: util.inspect(value) };
  } catch (thrown) {
    return { error: describe(thrown) };
  }
}

function run({ code, metadata: { sandbox_env = {}, cell_env = {} }, count }) {
  Object.assign(process.env, sandbox_env);
  const before = Object.keys(cell_env).map((name) => [name, process.env[name]]);
  Object.assign(process.env, cell_env);
  const end = (endCell = (message) => {
    endCell = null;
    for (const [name, value] of before) {
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
    jupyter.postMessage(message);
  });
  // The inspector's REPL mode allows `await` at the top level, and declaring a name again.
  const expression = `${imports.rewrite(code)}\n//# sourceURL=cell-${count}`;
  debug.post("Runtime.evaluate", { expression, replMode: true, objectGroup: "cell" }, (failure, reply) =>
    // What the cell's settled promises still print belongs to it.
    setImmediate(() => endCell === end && end(failure ? { error: INTERRUPTED } : outcome(reply))),
  );
}

debug.connect();
capture("stdout");
capture("stderr");
provideLoaders();
// An interrupt signals the whole process group, for the sake of the cell's child processes.
process.on("SIGINT", () => {});
process.on("uncaughtException", (thrown) => print("stderr", `Uncaught ${util.inspect(thrown)}\n`));
jupyter.on("error", (error) => fs.writeSync(2, `${error.stack}\n`));
jupyter.on("exit", () => process.exit(1));
jupyter.on("message", (message) => (message.interrupt ? endCell?.({ error: INTERRUPTED }) : run(message)));

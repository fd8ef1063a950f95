// The thread that speaks Jupyter's protocol. It stays responsive while a cell holds the main thread.
"use strict";

const { createHmac, randomUUID } = require("node:crypto");
const inspector = require("node:inspector");
const { parentPort: main, workerData } = require("node:worker_threads");
const zmtp = require("./zmtp");

const DELIMITER = "<IDS|MSG>";
const SPINNING_AFTER_MS = 250;
const SENDER = { session: randomUUID(), username: "", version: "5.3" };
const INFO = {
  status: "ok",
  protocol_version: SENDER.version,
  implementation: "hibernal",
  implementation_version: "1",
  banner: "",
  language_info: { name: "javascript", version: process.versions.node, file_extension: ".js" },
};

const { connection, backlog } = workerData;
const queue = [];
let count = 0;

function sign(parts) {
  return parts.reduce((mac, part) => mac.update(part), createHmac("sha256", connection.key)).digest("hex");
}

function encode(type, parent, content) {
  const header = { ...SENDER, msg_id: randomUUID(), msg_type: type, date: new Date() };
  const parts = [header, parent, {}, content].map((part) => JSON.stringify(part));
  return [DELIMITER, sign(parts), ...parts].map((part) => Buffer.from(part));
}

function receive(frames, respond) {
  const start = frames.findIndex((frame) => frame.toString() === DELIMITER) + 2;
  const parts = frames.slice(start, start + 4);
  if (parts.length < 4 || frames[start - 1].toString() !== sign(parts)) return;
  const [header, , metadata, content] = parts.map((part) => JSON.parse(part));
  const publish = (type, body) => broadcast(encode(type, header, body));
  const finish = (body) => {
    respond(encode(header.msg_type.replace("_request", "_reply"), header, body));
    publish("status", { execution_state: "idle" });
  };
  publish("status", { execution_state: "busy" });
  switch (header.msg_type) {
    case "execute_request":
      if (queue.push({ code: content.code, metadata, publish, finish }) === 1) startCell();
      return;
    case "interrupt_request":
      if (queue.length > 0) interrupt(queue[0]);
      return finish({ status: "ok" });
    case "kernel_info_request":
      return finish(INFO);
    default:
      return finish({ status: "error", ename: "Unsupported", evalue: header.msg_type, traceback: [] });
  }
}

function startCell() {
  const { code, metadata, publish } = queue[0];
  publish("execute_input", { code, execution_count: ++count });
  main.postMessage({ code, metadata, count });
}

function endCell({ text, error }) {
  const { publish, finish } = queue.shift();
  if (error) publish("error", error);
  if (text) publish("execute_result", { execution_count: count, data: { "text/plain": text }, metadata: {} });
  finish({ status: error ? "error" : "ok", execution_count: count, ...error });
  if (queue.length > 0) startCell();
}

// A cell may be waiting for a child process, awaiting a promise or spinning, and each needs its own remedy.
function interrupt(cell) {
  const abandon = () => queue[0] === cell && main.postMessage({ interrupt: true });
  process.kill(0, "SIGINT");
  abandon();
  setTimeout(() => {
    if (queue[0] !== cell) return;
    const debug = new inspector.Session();
    debug.connectToMainThread();
    debug.post("Runtime.terminateExecution", () => setImmediate(() => (debug.disconnect(), abandon())));
  }, SPINNING_AFTER_MS);
}

main.on("message", (message) => {
  if (!message.stream) return endCell(message);
  queue[0]?.publish("stream", { name: message.stream, text: message.text });
  Atomics.sub(backlog, 0, 1);
  Atomics.notify(backlog, 0);
});

const broadcast = zmtp.listen("PUB", connection.ip, connection.iopub_port, () => {});
zmtp.listen("ROUTER", connection.ip, connection.shell_port, receive);
zmtp.listen("ROUTER", connection.ip, connection.control_port, receive);
zmtp.listen("ROUTER", connection.ip, connection.stdin_port, () => {});
zmtp.listen("REP", connection.ip, connection.hb_port, (frames, respond) => respond(frames));

// As much of ZeroMQ's wire protocol (ZMTP 3.0, without security) as a kernel's listening sockets need.
"use strict";

const net = require("node:net");

const MORE = 1;
const LONG = 2;
const COMMAND = 4;
const GREETING_BYTES = 64;

function greeting() {
  const bytes = Buffer.alloc(GREETING_BYTES);
  bytes[0] = 0xff;
  bytes[9] = 0x7f;
  bytes[10] = 3;
  bytes.write("NULL", 12);
  return bytes;
}

function frame(flags, body) {
  if (body.length < 256) return [Buffer.from([flags, body.length]), body];
  const head = Buffer.alloc(9, flags | LONG);
  head.writeBigUInt64BE(BigInt(body.length), 1);
  return [head, body];
}

function ready(type) {
  const length = String.fromCharCode(0, 0, 0, type.length);
  return frame(COMMAND, Buffer.from(`\x05READY\x0bSocket-Type${length}${type}`));
}

// Yields how many bytes it needs next, and is resumed with them.
function* parse(onMessage) {
  yield GREETING_BYTES;
  for (let frames = []; ; ) {
    const [flags] = yield 1;
    const body = yield flags & LONG ? Number((yield 8).readBigUInt64BE()) : (yield 1)[0];
    if (flags & COMMAND) continue;
    frames.push(body);
    if (!(flags & MORE)) onMessage(frames.splice(0));
  }
}

function send(peer, frames) {
  peer.write(Buffer.concat(frames.flatMap((body, i) => frame(i + 1 < frames.length ? MORE : 0, body))));
}

// Calls `onMessage(frames, reply)` for each message, and returns a function that sends to every peer.
function listen(type, host, port, onMessage) {
  const peers = new Set();
  const server = net.createServer({ noDelay: true }, (peer) => {
    const parser = parse((frames) => {
      // A subscriber's first message is its subscription. Before that, it is not ready for any.
      peers.add(peer);
      onMessage(frames, (reply) => send(peer, reply));
    });
    let needed = parser.next().value;
    let [chunks, held] = [[], 0];
    peer.on("data", (chunk) => {
      chunks.push(chunk);
      held += chunk.length;
      while (held >= needed) {
        const bytes = chunks.length === 1 ? chunks[0] : Buffer.concat(chunks);
        [chunks, held] = [[bytes.subarray(needed)], held - needed];
        needed = parser.next(bytes.subarray(0, needed)).value;
      }
    });
    peer.on("error", () => peer.destroy());
    peer.on("close", () => peers.delete(peer));
    peer.write(Buffer.concat([greeting(), ...ready(type)]));
  });
  server.listen(port, host);
  return (frames) => peers.forEach((peer) => send(peer, frames));
}

module.exports = { listen };

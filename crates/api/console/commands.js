// A sandbox's commands, with their output and receipts.

import { beginning, get, send } from "./api.js";
import { h, reload } from "./dom.js";
import { bytes, commandLine, moment, span, words } from "./format.js";
import { address, banner, card, empty, facts, snippet, table, tag, when } from "./widgets.js";

const MOST_COMMANDS = 200;
/** The guest keeps less than this of one command, even as JSON. */
const MOST_OUTPUT = 16 << 20;
const SHOWN_OUTPUT = 256 << 10;
/** Colours and cursor movements, which mean nothing in a page. */
const ESCAPES = /\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))/g;

/** @param {Exit | null} exit */
function outcome(exit) {
  if (!exit) return tag("running", "info");
  return tag(exit.reason === "exited" ? `exit ${exit.code}` : words(exit.reason), exit.code === 0 ? "good" : "bad");
}

/** @param {Command} command */
const length = ({ started_at: from, exit }) => span(Math.max((exit ? Date.parse(exit.at) : Date.now()) - Date.parse(from), 0) / 1000);

/**
 * @param {string} id
 * @param {string} command
 */
async function readOutput(id, command) {
  const { text } = await beginning(await send("GET", ["sandboxes", id, "commands", command, "output"]), MOST_OUTPUT);
  /** @type {OutputLine[]} */
  const lines = text.split("\n").slice(0, -1).map((line) => JSON.parse(line));
  const decoder = new TextDecoder();
  const pieces = lines.flatMap(({ type, text, base64, length, detail }) => {
    if (type === "lost") return [{ type, text: `[${bytes(length ?? 0)} are no longer kept]\n` }];
    if (type === "error") return [{ type: "lost", text: `[${detail}]\n` }];
    const data = Uint8Array.from(atob(base64 ?? ""), (byte) => byte.charCodeAt(0));
    const piece = text ?? decoder.decode(data, { stream: true });
    return piece ? [{ type, text: piece.replace(ESCAPES, "") }] : [];
  });
  let room = SHOWN_OUTPUT;
  const last = pieces.reverse().filter(({ text }) => (room -= text.length) + text.length > 0);
  return [...(last.length < pieces.length ? [{ type: "lost", text: "[\"hibernal logs\" has the earlier output]\n" }] : []), ...last.reverse()];
}

/** @param {Operation} it */
const receipt = (it) =>
  facts([
    ["Key", h("code", {}, it.key)],
    ["Receipt", it.state === "done" ? `Done${it.settled ? ", as a caller has settled it" : ""}. A retry replays it.` : words(it.state)],
    ["Saved in", it.save && h("code", {}, it.save)],
    ["Since then", it.rolled_back && "The sandbox has been rolled back, and no longer has the files that it wrote."],
  ]);

/**
 * @param {string} chosen A command's id.
 * @returns {Tab}
 */
export function commands(chosen) {
  /** @type {Command[]} */
  let all = [];
  /** @type {Operation[]} */
  let operations = [];
  /** @type {{ type: string, text: string }[] | undefined} */
  let output;
  let hadEnded = false;

  /** @param {Sandbox} sandbox */
  async function load({ id, state }) {
    const lists = ["commands", "operations"].map((it) => get(["sandboxes", id, it], { limit: MOST_COMMANDS }));
    [all, operations] = await Promise.all(lists);
    const command = all.find((it) => it.id === chosen);
    // Reading one that has not ended would wake the sandbox, and reading it again and again would keep it awake.
    if (command && (command.exit ? !hadEnded : !output && state === "running") && !["removed", "purged"].includes(state)) {
      [output, hadEnded] = [await readOutput(id, chosen), command.exit !== null];
    }
  }

  /** @param {Command} command */
  function details(command) {
    const operation = operations.find((it) => it.command === command.id);
    const again = !command.exit && h("button", { onclick: () => ((output = undefined), reload()) }, "Refresh output");
    const text = output?.map((piece) => h("span", { class: piece.type }, piece.text));
    const none = h("span", { class: "lost" }, output ? "No output" : "Its output can be read while the sandbox runs");
    return card(
      "Command",
      again,
      h("pre", { class: "typed" }, commandLine(command.argv)),
      facts([["Outcome", [outcome(command.exit), ` ${length(command)}`]], ["Started", `${moment(command.started_at)}, as ${command.user}`]]),
      operation && receipt(operation),
      h("pre", { class: "output", tabindex: 0, role: "region", "aria-label": "Output" }, text?.length ? text : none),
    );
  }

  /** @param {Sandbox} sandbox */
  function render({ id, name }) {
    const row = (/** @type {Command} */ it) => {
      const line = h("a", { href: address(id, "commands", it.id), class: "mono clip" }, commandLine(it.argv));
      const marks = [it.setup && tag("set-up"), it.service && tag(`service ${it.service}`), it.operation && tag(`key ${it.operation}`)];
      return { key: it.id, isCurrent: it.id === chosen, cells: [[line, ...marks], outcome(it.exit), length(it), when(it.started_at)] };
    };
    const doubts = operations.filter((it) => it.state === "unknown").map((it) => {
      const advice = "It may have run, and a retry is refused until you settle it with “hibernal op settle”.";
      return banner("warn", `The outcome of the key ${it.key} is unknown`, h("code", { class: "block" }, commandLine(it.argv)), advice);
    });
    const advice = "Each command is listed with its output. One that has a key runs at most once, and gets a receipt.";
    const listed = all.length
      ? table("Commands", ["Command", "Outcome", ">Took", ">Started"], all.map(row))
      : empty("No commands yet", advice, snippet(`hibernal exec ${name ?? id} --op first -- echo hello`));
    const command = all.find((it) => it.id === chosen);
    return h("div", {}, doubts, h("div", { class: command && "columns even" }, card("Commands", null, listed), command && details(command)));
  }
  return { load, render };
}

// One sandbox: its heading, what can be done to it, and its tabs.

import { get, post, send } from "./api.js";
import { commands } from "./commands.js";
import { h } from "./dom.js";
import { files } from "./files.js";
import { ago, bytes, words } from "./format.js";
import { history } from "./history.js";
import { summary } from "./summary.js";
import { act, address, ask, badge, banner, empty, explain, link } from "./widgets.js";

/** @type {Record<string, [string, (item: string) => Tab]>} */
const TABS = {
  overview: ["Overview", summary],
  commands: ["Commands", commands],
  history: ["Snapshots and saves", history],
  files: ["Files", files],
};

/** @param {Sandbox} sandbox */
function actions({ id, name, state }) {
  const [path, called] = [["sandboxes", id], name ?? id];
  /** @type {(label: string, doing: string, verb: string) => Element} */
  const simple = (label, doing, verb) =>
    h("button", { onclick: () => act(doing, async () => void (await post([...path, verb]))) }, label);

  async function snapshot() {
    const field = h("input", { autofocus: true, placeholder: "before-upgrade" });
    const note = h("p", {}, "It keeps the files and the processes as they are now. The sandbox goes on.");
    if (!(await ask("Take a snapshot", "Take snapshot", note, h("label", {}, "Name (optional)", field)))) return;
    await act("Taking a snapshot", async () => {
      const made = await post([...path, "snapshots"], { name: field.value.trim() || null });
      return ["Took the snapshot ", h("a", { href: address(id, "history") }, made.name ?? made.id)];
    });
  }
  const fork = () =>
    act("Forking", async () => {
      const { sandboxes, errors } = await post([...path, "fork"]);
      if (errors.length) throw new Error(errors[0].detail);
      return ["Forked as ", link(sandboxes[0])];
    });
  async function remove() {
    const note = "Its processes end. Unless it is ephemeral, its files can be brought back for a time, by default a day.";
    if (!(await ask(`Remove ${called}?`, "Remove", h("p", {}, note)))) return;
    await act("Removing", async () => void (await send("DELETE", path)));
  }

  if (state === "purged") return [];
  if (state === "removed") return [simple("Bring back", "Bringing it back", "undelete")];
  return [
    state === "running" ? simple("Pause", "Pausing", "pause") : simple("Resume", "Resuming", "resume"),
    h("button", { onclick: snapshot }, "Snapshot"),
    h("button", { onclick: fork }, "Fork"),
    h("button", { class: "danger", onclick: remove }, "Remove"),
  ];
}

/** @param {Sandbox} it */
const warnings = (it) => [
  it.download && banner("info", "Fetching from the store", `${bytes(it.download.done_bytes)} of ${bytes(it.download.total_bytes)}`),
  it.save_failure && banner("bad", "Saves are failing", it.save_failure),
  it.quarantine && banner("bad", "In quarantine", `It was cut off ${ago(it.quarantine.at)}, and does not wake.`),
  it.dump_failure && banner("warn", "It could not be hibernated, and stays frozen", it.dump_failure),
  it.purge_at && banner("warn", "Removed", `Its files are deleted for good ${ago(it.purge_at)}.`),
];

/**
 * @param {string} reference
 * @param {string} tabName
 * @param {string} item What is open within the tab.
 * @returns {View}
 */
export function sandbox(reference, tabName, item) {
  const current = Object.hasOwn(TABS, tabName) ? tabName : "overview";
  const tab = TABS[current][1](item);
  /** @type {Sandbox | undefined} */
  let record;
  let refusal = "";

  async function load() {
    const found = await get(["sandboxes", reference]);
    try {
      await tab.load(found);
      refusal = "";
    } catch (error) {
      refusal = explain(error);
    }
    record = found;
  }

  function render() {
    const crumb = h("a", { href: "#/", class: "crumb" }, "← Sandboxes");
    if (!record) return h("div", {}, crumb);
    const { id, name, state, reason, changed_at: changed } = record;
    const tabs = Object.entries(TABS).map(([key, [label]]) =>
      h("a", { href: address(id, key), "aria-current": key === current && "page" }, label),
    );
    const cause = `${reason === "requested" ? "" : `${words(reason)}, `}${ago(changed)}`;
    const heading = h("div", {}, h("h1", {}, name ?? id), badge(state), h("span", { class: "faint" }, cause));
    return h(
      "div",
      {},
      crumb,
      h("header", { class: "title" }, heading, h("div", { class: "actions" }, actions(record))),
      warnings(record),
      h("nav", { class: "tabs", "aria-label": "Sandbox", "data-key": "tabs" }, tabs),
      h("div", { "data-key": current }, refusal ? h("div", { class: "card" }, empty("This cannot be shown", refusal)) : tab.render(record)),
    );
  }
  return { title: () => record?.name ?? reference, load, render, every: 1500 };
}

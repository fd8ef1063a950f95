// A sandbox's snapshots and saves, and comparing with, forking and going back to them.

import { get, post } from "./api.js";
import { h, redraw } from "./dom.js";
import { bytes, figure, moment } from "./format.js";
import { act, ask, card, empty, explain, faint, link, snippet, table, tag, when } from "./widgets.js";

const SHOWN_CHANGES = 2000;

/**
 * @param {string} id
 * @param {string} point
 * @param {string} called
 */
async function showDiff(id, point, called) {
  /** @type {Diff | undefined} */
  let diff;
  await act("Comparing", async () => void (diff = await get(["sandboxes", id, "diff"], { from: point })));
  if (!diff) return;
  const { changes, truncated } = diff;
  const items = changes.slice(0, SHOWN_CHANGES).map(({ kind, path }) =>
    h("li", {}, tag(kind, { added: "good", deleted: "bad" }[kind] ?? "info"), h("code", {}, path)),
  );
  const count = `${truncated ? "More than " : ""}${figure(changes.length)} ${changes.length === 1 ? "path has" : "paths have"} changed`;
  const rest = changes.length > SHOWN_CHANGES ? "; “hibernal diff” lists more than are shown here" : "";
  const listed = items.length > 0 && h("ul", { class: "changes", tabindex: 0 }, items);
  await ask(`Changes since ${called}`, null, h("p", {}, items.length ? `${count}${rest}.` : "No file has changed."), listed);
}

/**
 * @param {Sandbox} sandbox
 * @param {string} point
 * @param {string} template The same point, as something to create from.
 * @param {string} called
 */
function buttons({ id, name }, point, template, called) {
  const fork = () => act("Forking", async () => ["Forked as ", link(await post(["sandboxes"], { template }))]);
  async function rollBack() {
    const note = `Its files and processes go back to ${called}. What it has now is kept as a snapshot, so you can undo this.`;
    if (!(await ask(`Roll ${name ?? id} back?`, "Roll back", h("p", {}, note)))) return;
    await act("Rolling back", async () => (await post(["sandboxes", id, "rollback"], { to: point }), `Rolled back to ${called}`));
  }
  /** @type {[string, string, () => unknown][]} */
  const all = [["Diff", "Diff with", () => showDiff(id, point, called)], ["Fork", "Fork from", fork], ["Roll back", "Roll back to", rollBack]];
  const each = all.map(([text, label, onclick]) => h("button", { class: "small", "aria-label": `${label} ${called}`, onclick }, text));
  return h("div", { class: "actions" }, each);
}

/** @returns {Tab} */
export function history() {
  /** @type {Snapshot[]} */
  let snapshots = [];
  /** @type {Save[]} */
  let saves = [];
  /** @type {string | null} The last save when they were listed, since that takes requests to the store. */
  let listedAt = null;
  let [shown, failure] = [10, ""];

  /** @param {Sandbox} sandbox */
  async function load({ id, saved_at: last }) {
    ({ snapshots } = await get(["snapshots"], { sandbox: id, limit: 1000 }));
    if (!last || last === listedAt) return;
    try {
      [saves, listedAt, failure] = [await get(["sandboxes", id, "saves"]), last, ""];
    } catch (error) {
      failure = explain(error);
    }
  }

  /** @param {Sandbox} sandbox */
  function snapshotTable(sandbox) {
    const row = (/** @type {Snapshot} */ { id, name, undo, memory_image_bytes: image, created_at: at }) => {
      const label = [h("span", { class: name ? "name" : "mono" }, name ?? id), undo && tag("before a rollback")];
      const holds = image === null ? "files" : `files and ${bytes(image)} of memory`;
      return { key: id, cells: [label, holds, when(at), buttons(sandbox, id, id, name ?? id)] };
    };
    const advice = "A snapshot keeps files and processes until you remove it. Take one with the button above, or:";
    return snapshots.length
      ? table("Snapshots", ["Snapshot", "Holds", "Taken", ">Actions"], snapshots.map(row))
      : empty("No snapshots", advice, snippet(`hibernal snapshot ${sandbox.name ?? sandbox.id} --name before-upgrade`));
  }

  /** @param {Sandbox} sandbox */
  function saveTable(sandbox) {
    if (failure) return empty("The saves cannot be listed", failure);
    if (sandbox.expires_at) return empty("No saves", "An ephemeral sandbox is not saved.");
    if (!saves.length && sandbox.save_lag_seconds !== null) return empty("No saves yet", "The first is on its way to the store.");
    if (!saves.length) {
      const advice = "With a store, a sandbox is saved every few seconds while it writes, and outlives its host.";
      return empty("No saves", advice, snippet("hibernal serve --store s3://bucket/prefix"));
    }
    const row = (/** @type {Save} */ { id, at }) => ({
      key: id,
      cells: [moment(at), h("span", { class: "mono faint" }, id), when(at), buttons(sandbox, id, `${sandbox.id}@${id}`, `the save of ${moment(at)}`)],
    });
    const more = h("button", { onclick: () => ((shown += 100), redraw()) }, "Show earlier saves");
    return [table("Saves", ["Shows", "Save", "Age", ">Actions"], saves.slice(0, shown).map(row)), saves.length > shown && h("footer", {}, more)];
  }

  return {
    load,
    render: (sandbox) =>
      h("div", {}, card("Snapshots", faint("named, and kept"), snapshotTable(sandbox)), card("Saves", faint("automatic, in the store"), saveTable(sandbox))),
  };
}

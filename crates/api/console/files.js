// A sandbox's files. They are read once, since every read counts as activity, and never while it sleeps.

import { beginning, get, post, send } from "./api.js";
import { h, reload } from "./dom.js";
import { bytes, figure } from "./format.js";
import { act, address, card, empty, explain, faint, table, when } from "./widgets.js";

const SHOWN_ENTRIES = 1000;
const SHOWN_BYTES = 256 << 10;
/** A download passes through the page's memory, since only a script can send the key. */
const LARGEST_DOWNLOAD = 256 << 20;

/**
 * @param {string} id
 * @param {FileEntry} file
 */
const download = (id, { path, name }) =>
  act("Downloading", async () => {
    const data = await (await send("GET", ["sandboxes", id, "files"], { query: { path } })).blob();
    // With its own type a blob could be opened as a page of this origin.
    const href = URL.createObjectURL(new Blob([data], { type: "application/octet-stream" }));
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
    return null;
  });

/**
 * @param {string} id
 * @param {string} path
 */
function crumbs(id, path) {
  const parts = path.split("/").filter(Boolean);
  const step = (/** @type {string} */ part, /** @type {number} */ at) =>
    h("a", { href: address(id, "files", `/${parts.slice(0, at).join("/")}`) }, part);
  const steps = ["/", ...parts].flatMap((part, at) => [at > 1 && "/", step(part, at)]);
  return h("nav", { class: "path mono", "aria-label": "Path" }, steps);
}

/**
 * @param {string} id
 * @param {FileEntry[]} entries
 */
function listing(id, entries) {
  if (!entries.length) return empty("This directory is empty", "“hibernal cp” copies files in and out.");
  const row = (/** @type {FileEntry} */ it) => {
    const isDirectory = it.kind === "directory";
    const name = h("a", { href: address(id, "files", it.path), class: isDirectory ? "mono name" : "mono" }, it.name + (isDirectory ? "/" : ""));
    const cells = [[name, it.link_target && faint(` → ${it.link_target}`)], it.owner, isDirectory ? "" : bytes(it.size_bytes), when(it.modified_at)];
    return { key: it.path, cells };
  };
  const sorted = entries.toSorted((one, other) => Number(other.kind === "directory") - Number(one.kind === "directory"));
  const rest = entries.length - SHOWN_ENTRIES;
  const rows = sorted.slice(0, SHOWN_ENTRIES).map(row);
  return [table("Files", ["Name", "Owner", ">Size", ">Changed"], rows), rest > 0 && h("footer", {}, faint(`and ${figure(rest)} more`))];
}

/**
 * @param {string} wanted A path.
 * @returns {Tab}
 */
export function files(wanted) {
  /** @type {{ entry: FileEntry, entries?: FileEntry[], content?: { text: string, isCut: boolean } } | undefined} */
  let found;
  /** @type {unknown} */
  let failure;

  /** @param {string} id */
  async function read(id) {
    const stat = (/** @type {string} */ path) => get(["sandboxes", id, "files", "stat"], { path });
    /** @type {FileEntry} */
    const entry = await (wanted ? stat(wanted) : stat("/workspace").catch(() => stat("/")));
    const query = { path: entry.path };
    if (entry.kind === "directory") return { entry, entries: await get(["sandboxes", id, "directory"], query) };
    if (entry.kind !== "file") return { entry };
    return { entry, content: await beginning(await send("GET", ["sandboxes", id, "files"], { query }), SHOWN_BYTES) };
  }

  /** @param {Sandbox} sandbox */
  async function load({ id, state }) {
    if (!found && !failure && state === "running") await read(id).then((it) => (found = it), (error) => (failure = error));
  }

  /** @param {Sandbox} sandbox */
  function render({ id, state }) {
    const again = h("button", { onclick: () => ((found = failure = undefined), reload()) }, "Refresh");
    if (failure) return card("Files", null, empty("This cannot be shown", explain(failure), again));
    if (!found && ["removed", "purged"].includes(state)) return card("Files", null, empty(`This sandbox is ${state}`, "Its files cannot be read."));
    if (!found) {
      const wake = () => act("Resuming", async () => void (await post(["sandboxes", id, "resume"])));
      const button = h("button", { class: "primary", onclick: wake }, "Resume and browse");
      return card("Files", null, empty(`This sandbox is ${state}`, "Its files are read through it, and looking does not wake it.", button));
    }
    const { entry, entries, content } = found;
    if (entries) return card("Files", crumbs(id, entry.path), listing(id, entries), h("footer", {}, faint("As when it was opened"), again));
    if (!content) return card("Files", crumbs(id, entry.path), empty("Nothing to show", "This is a device, a pipe, a socket or a broken link."));
    const shown = content.text.includes("\0")
      ? empty("This file is not text", "Download it to open it.")
      : h("pre", { class: "output", tabindex: 0, role: "region", "aria-label": "Content" }, content.text);
    const size = faint(`${bytes(entry.size_bytes)}${content.isCut ? `, of which the first ${bytes(SHOWN_BYTES)} are shown` : ""}`);
    const save = entry.size_bytes > LARGEST_DOWNLOAD ? faint("“hibernal cp” downloads it") : h("button", { onclick: () => download(id, entry) }, "Download");
    return card("Files", crumbs(id, entry.path), shown, h("footer", {}, size, save));
  }
  return { load, render };
}

// The list of sandboxes.

import { get } from "./api.js";
import { h, reload } from "./dom.js";
import { bytes, figure, money } from "./format.js";
import { badge, empty, examplePrices, faint, link, saveLag, snippet, table, tag, when } from "./widgets.js";

const PAGE = 50;
const PRESENT = ["running", "frozen", "hibernated", "stopped", "archived"];

/**
 * @param {URLSearchParams} query
 * @returns {View}
 */
export function list(query) {
  let [search, state] = [query.get("search") ?? "", query.get("state") ?? ""];
  /** @type {string[]} The cursor of each page after the first, up to this one. */
  let trail = [];
  /** @type {Overview | undefined} */
  let found;
  let asked = 0;

  async function load() {
    const own = ++asked;
    const answer = await get(["overview"], { search, state: state || null, limit: PAGE, after: trail.at(-1) });
    if (own === asked) found = answer;
  }

  /** @type {(search: string, state: string) => void} */
  const filter = (...wanted) => {
    [search, state, trail] = [...wanted, []];
    const kept = Object.entries({ search, state }).filter(([, value]) => value);
    history.replaceState(null, "", `#/${kept.length ? "?" : ""}${new URLSearchParams(kept)}`);
    reload();
  };

  /** @param {Record<string, number>} counts */
  function chips(counts) {
    const all = PRESENT.reduce((sum, name) => sum + (counts[name] ?? 0), 0);
    const chip = (/** @type {string} */ name) =>
      h(
        "button",
        { "data-key": name, "aria-pressed": String(name === state), onclick: () => filter(search, name) },
        `${name || "all"} `,
        faint(figure(name ? (counts[name] ?? 0) : all)),
      );
    const shown = ["", ...PRESENT, "removed"].filter((name) => !name || counts[name] || name === state);
    return h("div", { class: "chips", role: "group", "aria-label": "State" }, shown.map(chip));
  }

  /** @param {Overview} overview */
  function rows({ sandboxes, pricing }) {
    const row = (/** @type {Overview["sandboxes"][0]} */ it) => {
      const notes = [it.template, ...Object.entries(it.metadata).map((pair) => pair.join("="))].join(" · ");
      const flags = [it.parent && tag("worker"), it.quarantine && tag("quarantined", "bad")];
      const cells = [
        [link(it), ...flags, h("div", { class: "detail" }, notes.slice(0, 200))],
        badge(it.state),
        it.owner,
        `${it.cpus} vCPU · ${bytes(it.memory_bytes)}`,
        saveLag(it),
        when(it.active_at),
        money(it.cost ?? 0, pricing.currency),
      ];
      return { key: it.id, cells };
    };
    const headings = ["Sandbox", "State", "Owner", "Size", "Save lag", "Last active", ">Cost, 30 days"];
    return table("Sandboxes", headings, sandboxes.map(row));
  }

  function nothing() {
    if (search || state || trail.length) {
      const clear = () => filter("", "");
      const advice = "A search looks at names, ids, templates and metadata values.";
      return empty("No sandbox matches", advice, h("button", { onclick: clear }, "Show all"));
    }
    const advice = "Make one with the command line, or with an E2B or OpenSandbox SDK. It shows up here at once.";
    return empty("No sandboxes yet", advice, snippet("hibernal create --name demo\nhibernal exec demo -- echo hello"));
  }

  /** @param {string | null} next */
  function pager(next) {
    const go = (/** @type {string[]} */ to) => () => ((trail = to), reload());
    const buttons = [
      h("button", { disabled: !trail.length, onclick: go(trail.slice(0, -1)) }, "Newer"),
      h("button", { disabled: !next, onclick: go([...trail, next ?? ""]) }, "Older"),
    ];
    return (trail.length > 0 || next) && h("footer", {}, faint(`Page ${trail.length + 1}`), buttons);
  }

  function render() {
    const field = h("input", {
      id: "search",
      type: "search",
      value: search,
      maxlength: 64,
      placeholder: "Search  ( / )",
      "aria-label": "Search sandboxes",
      autocomplete: "off",
      oninput: (event) => filter(event.target.value, state),
    });
    const openFirst = (/** @type {Event} */ event) => {
      event.preventDefault();
      /** @type {HTMLElement | null} */ (document.querySelector("tbody a"))?.focus();
    };
    return h(
      "div",
      {},
      h("header", { class: "title" }, h("h1", {}, "Sandboxes"), h("form", { role: "search", onsubmit: openFirst }, field)),
      found && [
        chips(found.counts),
        h("div", { class: "card" }, found.sandboxes.length ? rows(found) : nothing(), pager(found.next)),
        found.sandboxes.length > 0 && examplePrices(found.pricing),
      ],
    );
  }
  return { title: () => "Sandboxes", load, render, every: 1500 };
}

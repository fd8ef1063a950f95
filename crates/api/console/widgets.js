// The pieces that pages share.

import { h, reload } from "./dom.js";
import { ago, sentence, span } from "./format.js";

/** @typedef {import("./dom.js").Child} Child */

/** @param {string} state */
export const badge = (state) => h("span", { class: `badge ${state}` }, state);

/** @type {(text: string, tone?: string) => Element} */
export const tag = (text, tone = "") => h("span", { class: `tag ${tone}` }, text);

/** @param {string} text */
export const faint = (text) => h("span", { class: "faint" }, text);

/** @param {string | null} at */
export const when = (at) => (at ? h("time", { datetime: at, title: String(new Date(at)) }, ago(at)) : faint("–"));

/** @type {(id: string, ...rest: string[]) => string} */
export const address = (id, ...rest) => `#/sandboxes/${[id, ...rest].map(encodeURIComponent).join("/")}`;

/** @param {{ id: string, name: string | null }} sandbox */
export const link = ({ id, name }) => h("a", { href: address(id), class: name ? "name" : "name mono" }, name ?? id);

/** @param {Sandbox} sandbox */
export function saveLag({ save_failure: failure, held, save_lag_seconds: lag, saved_at: at }) {
  if (failure) return h("span", { class: "tag bad", title: failure }, "saves fail");
  if (held) return tag("held for its saves", "warn");
  if (lag) return h("span", { class: lag > 5 ? "tag warn" : "" }, span(lag));
  return faint(lag === 0 ? "all saved" : at ? `saved ${ago(at)}` : "not saved");
}

/**
 * A heading that starts with `>` is that of a column of figures.
 * @param {string} label
 * @param {string[]} headings
 * @param {{ key: string, cells: Child[], isCurrent?: boolean }[]} rows
 */
export function table(label, headings, rows) {
  const align = (/** @type {number} */ column) => headings[column].startsWith(">") && "figure";
  const heading = headings.map((it, at) => h("th", { scope: "col", class: align(at) }, it.replace(">", "")));
  const body = rows.map(({ key, cells, isCurrent }) =>
    h("tr", { "data-key": key, class: isCurrent && "current" }, cells.map((it, at) => h("td", { class: align(at) }, it))),
  );
  const whole = h("table", { "aria-label": label }, h("thead", {}, h("tr", {}, heading)), h("tbody", {}, body));
  return h("div", { class: "scroll" }, whole);
}

/** @type {(title: string, aside: Child, ...children: Child[]) => Element} */
export const card = (title, aside, ...children) =>
  h("section", { class: "card", "data-key": title }, h("header", {}, h("h2", {}, title), aside), ...children);

/** @type {(title: string, advice: string, ...more: Child[]) => Element} */
export const empty = (title, advice, ...more) =>
  h("div", { class: "empty" }, h("h3", {}, title), h("p", {}, advice), ...more);

/** @param {string} text */
export const snippet = (text) => h("pre", { class: "snippet" }, text);

/** @type {(tone: string, title: string, ...more: Child[]) => Element} */
export const banner = (tone, title, ...more) =>
  h("div", { class: `banner ${tone}`, "data-key": title }, h("strong", {}, title), ...more);

/** @param {[string, Child][]} pairs Those without a value are left out. */
export const facts = (pairs) =>
  h("dl", {}, pairs.flatMap(([name, value]) => (value ? [h("dt", {}, name), h("dd", {}, value)] : [])));

/** @param {unknown} error */
export const explain = (error) => sentence(error instanceof Error ? error.message : String(error));

/**
 * Returns the way to take it down.
 * @param {string} tone
 * @param {Child[]} content
 */
function notify(tone, ...content) {
  /** @type {() => void} */
  const close = () => notice.remove();
  const cross = h("button", { class: "quiet", "aria-label": "Dismiss", onclick: close }, "×");
  const notice = h("div", { class: `notice ${tone}` }, h("div", {}, ...content), cross);
  document.getElementById("notices")?.append(notice);
  return close;
}

/** @type {Set<string>} */
const underWay = new Set();

/**
 * Shows that something is being done, and then how it went. A second click meanwhile does nothing.
 * @param {string} doing
 * @param {() => Promise<Child>} work Returns what to report.
 */
export async function act(doing, work) {
  if (underWay.has(doing)) return;
  underWay.add(doing);
  const close = notify("busy", `${doing}…`);
  try {
    const outcome = await work();
    if (outcome) setTimeout(notify("good", outcome), 8000);
  } catch (error) {
    notify("bad", explain(error));
  } finally {
    underWay.delete(doing);
    close();
    reload();
  }
}

/**
 * Returns whether the user has agreed. Without `action` there is nothing to agree to.
 * @param {string} title
 * @param {string | null} action
 * @param {Child[]} content
 * @returns {Promise<boolean>}
 */
export function ask(title, action, ...content) {
  /** @type {(event: Event) => void} */
  const agree = (event) => (event.preventDefault(), dialog.close("yes"));
  const buttons = [
    h("button", { type: "button", onclick: () => dialog.close() }, action ? "Cancel" : "Close"),
    action && h("button", { class: "primary" }, action),
  ];
  const form = h("form", { onsubmit: agree }, h("h2", {}, title), ...content, h("footer", {}, buttons));
  /** @type {HTMLDialogElement} */
  const dialog = h("dialog", { "aria-label": title }, form);
  document.body.append(dialog);
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => (dialog.remove(), resolve(dialog.returnValue === "yes"));
  });
}

/** @param {Pricing} pricing */
export const examplePrices = ({ example, name }) =>
  example &&
  h(
    "p",
    { class: "footnote" },
    `The prices are an example (${name}). Start the server with `,
    h("code", {}, "--rates FILE"),
    " for your own; ",
    h("code", {}, "hibernal cost derive"),
    " makes a card from a machine’s monthly price.",
  );

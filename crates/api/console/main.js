// The frame: which page is shown, keeping it fresh, the theme and the keyboard.

import { Problem, get, hasKey, setKey } from "./api.js";
import { h, patch } from "./dom.js";
import { list } from "./list.js";
import { signIn } from "./sign-in.js";
import { banner, empty, explain } from "./widgets.js";

const THEME = "hibernal.theme";
const RETRY = 3000;
const root = /** @type {HTMLElement} */ (document.getElementById("app"));

/** @type {View} */
let view;
/** @type {Status | undefined} */
let status;
/** @type {unknown} Why the last load failed. */
let failure;
/** Two addresses with the same one are the same page, on which the focus stays where it is. */
let page = "";
let [timer, loads, hasLoaded] = [0, 0, false];

/** @returns {Promise<Status>} */
const loadStatus = async () => (status ??= await get(["status"]));

/**
 * A page whose code is fetched when it is first needed, so that the list does not wait for it.
 * @param {() => Promise<View>} make
 * @returns {View}
 */
function lazily(make) {
  /** @type {View | undefined} */
  let real;
  return {
    title: () => real?.title() ?? "Loading",
    load: async () => (real ??= await make()).load(),
    render: () => real?.render() ?? h("div"),
    get every() {
      return real?.every ?? RETRY;
    },
  };
}

function route() {
  const [path, query] = location.hash.slice(2).split("?");
  // This decodes what is malformed too.
  const [section, id, tab = "", item = ""] = path.split("/").map((part) => new URLSearchParams(`p=${part}`).get("p") ?? "");
  const before = page;
  if (!hasKey()) [view, page, status] = [signIn(), "sign-in", undefined];
  else if (section === "cost") [view, page] = [lazily(async () => (await import("./cost.js")).cost(loadStatus)), "cost"];
  else if (section === "sandboxes" && id) [view, page] = [lazily(async () => (await import("./sandbox.js")).sandbox(id, tab, item)), `sandboxes/${id}`];
  else [view, page] = [list(new URLSearchParams(query)), "list"];
  [failure, hasLoaded] = [undefined, false];
  if (page !== before) {
    draw();
    scrollTo(0, 0);
    /** @type {HTMLElement | null} */ (root.querySelector("[autofocus]") ?? (before ? root.querySelector("main") : null))?.focus({ preventScroll: true });
  }
  if (hasKey()) loadStatus().then(() => hasLoaded && draw(), () => {});
  void load();
}

async function load() {
  const [own, current] = [++loads, view];
  clearTimeout(timer);
  const error = await current.load().catch((/** @type {unknown} */ error) => error);
  if (current !== view) return;
  [failure, hasLoaded] = [error, hasLoaded || !error];
  draw();
  if (own === loads && !document.hidden) timer = setTimeout(load, error ? RETRY : view.every);
}

const isDark = () => (localStorage.getItem(THEME) ?? (matchMedia("(prefers-color-scheme: dark)").matches && "dark")) === "dark";

function topBar() {
  /** @type {(href: string, label: string, isCurrent: boolean) => Element} */
  const place = (href, label, isCurrent) => h("a", { href, "aria-current": isCurrent && "page" }, label);
  const switchTheme = () => (localStorage.setItem(THEME, isDark() ? "light" : "dark"), draw());
  return h(
    "header",
    { class: "top", "data-key": "top" },
    h("button", { class: "skip", onclick: () => root.querySelector("main")?.focus() }, "Skip to content"),
    h("span", { class: "brand" }, h("img", { src: "/console/icon.svg", alt: "", width: 24, height: 24 }), "Hibernal"),
    h("nav", { "aria-label": "Main" }, place("#/", "Sandboxes", page !== "cost"), place("#/cost", "Cost", page === "cost")),
    h("span", { class: "faint team" }, status && `team ${status.team}`),
    h("button", { class: "quiet", onclick: switchTheme }, isDark() ? "Light theme" : "Dark theme"),
    h("button", { class: "quiet", onclick: () => setKey(null) }, "Sign out"),
  );
}

function draw() {
  const isMissing = failure instanceof Problem && failure.status === 404;
  const content = isMissing
    ? h("div", { class: "card" }, empty("Not found", explain(failure), h("a", { href: "#/" }, "Go to the list of sandboxes")))
    : view.render();
  const trouble = Boolean(failure) && !isMissing && banner("bad", explain(failure), "What is shown may be out of date. Trying again…");
  patch(root, h("div", { id: "app" }, hasKey() && topBar(), h("main", { tabindex: -1, "data-key": page }, trouble, content)));
  document.title = `${view.title()} · Hibernal`;
  document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "";
}

/**
 * `/` goes to the search, and the arrows, `j` and `k` from row to row.
 * @param {KeyboardEvent} event
 */
function onKey(event) {
  const { key, target } = event;
  if (!(target instanceof Element) || target.closest("dialog") || event.ctrlKey || event.metaKey || event.altKey) return;
  const [isTyping, row] = [target instanceof HTMLInputElement, target.closest("tbody tr")];
  /** @type {Record<string, number>} */
  const steps = { ...(!isTyping && { j: 1, k: -1 }), ...((row || target.id === "search") && { ArrowDown: 1, ArrowUp: -1 }) };
  const rows = [...root.querySelectorAll("tbody tr:has(a, button)")];
  const next = key in steps ? rows[rows.findIndex((it) => it === row) + steps[key]]?.querySelector("a, button") : null;
  const wanted = key === "/" && !isTyping ? document.getElementById("search") : next;
  if (wanted instanceof HTMLElement) {
    event.preventDefault();
    wanted.focus();
  }
}

addEventListener("hashchange", route);
addEventListener("session", route);
addEventListener("redraw", draw);
addEventListener("reload", load);
addEventListener("keydown", onKey);
document.addEventListener("visibilitychange", () => document.hidden || load());
route();

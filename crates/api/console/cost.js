// What the team's sandboxes cost, and whether keeping them pays. The server does all the arithmetic.

import { post } from "./api.js";
import { h, reload } from "./dom.js";
import { figure, moment, money, sentence } from "./format.js";
import { legend, plot, roundUp } from "./plot.js";
import { badge, card, empty, examplePrices, faint, link, snippet, table, when } from "./widgets.js";

const GIB = 2 ** 30;

/** @type {Record<Part, string>} */
const PARTS = {
  rebuilds: "Rebuilds",
  active_compute: "Active compute",
  retained_storage: "Retained storage",
  idle_time: "Idle time",
  lifecycle: "Export, reset, clean-up",
  platform: "Platform",
  operations: "Operating effort",
};

/** @type {Way[]} */
const WAYS = ["ephemeral", "persistent", "hybrid"];

/** @type {[string, string, number][]} A label, the field of the workload that it sets, and its unit. */
const ASSUMPTIONS = [
  ["Tasks a month", "tasks", 1],
  ["Workers a task", "workers", 1],
  ["Active minutes", "active_seconds", 60],
  ["Idle minutes", "idle_seconds", 60],
  ["Set-up seconds", "setup_seconds", 1],
  ["Disk in GiB", "disk_used_bytes", GIB],
];

/** @type {(label: string, value: string, note: string) => Element} */
const tile = (label, value, note) => h("div", { class: "card tile" }, faint(label), h("strong", {}, value), faint(note));

/** @param {Priced} priced */
function tiles({ measured, ephemeral, persistent, break_even_tasks: even, pays_up_to_tasks: most, rates: { currency } }) {
  const verdict = even === null ? "Never" : even === 1 ? "The first task" : `${figure(even)} tasks`;
  return h(
    "div",
    { class: "tiles" },
    tile("Measured", money(measured.total, currency), `since ${moment(measured.since)}`),
    tile("A month, persistent", money(persistent.total, currency), "workspaces are kept"),
    tile("A month, ephemeral", money(ephemeral.total, currency), "each task builds its own"),
    tile(most ? "Keeping pays up to" : "Keeping pays from", most ? `${figure(most)} tasks` : verdict, even === null ? "it saves less than it adds" : "a month, in each workspace"),
  );
}

/** @param {Priced} priced */
function breakEven(priced) {
  const { workload, break_even_tasks: even, rates } = priced;
  const ways = WAYS.slice(0, workload.workers > 0 ? 3 : 2);
  const most = roundUp(Math.max(1.5 * (even ?? 0), 1.1 * workload.tasks, 4));
  const total = (/** @type {Way} */ way, /** @type {number} */ tasks) => priced[way].base + priced[way].slope * tasks;
  const lines = ways.map((name) => ({ name, points: [0, most].map((x) => /** @type {[number, number]} */ ([x, total(name, x)])) }));
  const marks = [{ x: workload.tasks, text: `now: ${figure(workload.tasks)}` }];
  if (even !== null) marks.unshift({ x: even, text: `break-even: ${figure(even)}` });
  const drawn = plot({
    label: `A month’s cost by the number of tasks. ${even === null ? "Keeping never pays." : `Keeping pays from ${even} tasks.`}`,
    lines,
    marks,
    size: [760, 300],
    xs: [0, 0.25, 0.5, 0.75, 1].map((share) => share * most),
    top: roundUp(Math.max(...ways.map((way) => total(way, most)))),
    showX: figure,
    showY: (y) => money(y, rates.currency),
  });
  const body = h("div", { class: "body" }, drawn, legend(ways.map((way) => [way, way])));
  return card("Break-even", faint("a month’s cost, by the tasks in each active workspace"), body);
}

/** @param {Priced} priced */
function comparison(priced) {
  const price = (/** @type {number | null} */ amount) => (amount === null ? "–" : money(amount, priced.rates.currency));
  const parts = /** @type {Part[]} */ (Object.keys(PARTS)).filter((part, at) => at < 5 || WAYS.some((way) => priced[way][part]));
  const rows = [
    ...parts.map((part) => ({ key: part, cells: [PARTS[part], ...WAYS.map((way) => price(priced[way][part]))] })),
    { key: "total", cells: ["A month", ...WAYS.map((way) => price(priced[way].total))].map((it) => h("strong", {}, it)) },
    { key: "task", cells: ["A task", ...WAYS.map((way) => price(priced[way].per_task))] },
  ];
  const sums = WAYS.flatMap((way) =>
    priced[way].lines.map((it, at) => ({ key: way + at, cells: [sentence(way), PARTS[it.part], h("span", { class: "wrap" }, it.arithmetic), price(it.cost)] })),
  );
  const shown = h("details", {}, h("summary", {}, "Show the arithmetic"), table("Arithmetic", ["Way", "Part", "Product", ">Cost"], sums));
  const aside = faint("a hybrid keeps the workspace, and throws its workers away");
  return card("Three ways", aside, table("Three ways", ["Part", ...WAYS.map((way) => `>${sentence(way)}`)], rows), shown);
}

/** @param {CostReport} report */
function idlers({ idle, priced: [{ rates }] }) {
  const row = (/** @type {CostReport["idle"][0]} */ it) => ({
    key: it.id,
    cells: [link(it), badge(it.state), it.owner, when(it.active_at), money(it.monthly_cost, rates.currency)],
  });
  const listed = idle.length
    ? table("Idle sandboxes", ["Sandbox", "State", "Owner", "Last active", ">A month, if left as it is"], idle.map(row))
    : empty("Nothing is idle", "A sandbox that sleeps, or has done nothing for a minute, is listed here with what it costs to keep.");
  return card("Idle sandboxes that cost most", null, listed);
}

/**
 * @param {() => Promise<Status>} status
 * @returns {View}
 */
export function cost(status) {
  /** @type {CostReport | undefined} */
  let report;
  /** @type {Record<string, number | null>} */
  let workload = {};
  let asked = 0;

  async function load() {
    const own = ++asked;
    const answer = await post(["cost"], { team: (await status()).team, workload });
    if (own === asked) report = answer;
  }

  /** @param {Priced} priced */
  function assumptions({ workload: shown }) {
    const fields = ASSUMPTIONS.map(([label, name, unit]) => {
      /** @param {{ target: HTMLInputElement }} event */
      const onchange = ({ target }) => {
        if (!target.reportValidity()) return;
        workload[name] = target.value ? target.valueAsNumber * unit : null;
        reload();
      };
      const placeholder = Number(((shown[name] ?? 0) / unit).toPrecision(3));
      return h("label", {}, label, h("input", { type: "number", min: 0, max: 1e6, step: "any", placeholder, onchange }));
    });
    const note = `The grey figures are measured, for ${figure(shown.active_workspaces ?? 0)} active workspaces of ${figure(shown.workspaces)}. `;
    const advice = !shown.setup_seconds && ["Run set-up commands with ", h("code", {}, "exec --setup"), " to have rebuilds measured too."];
    const restore = h("button", { type: "reset", onclick: () => ((workload = {}), reload()) }, "Back to measured");
    const form = h("form", { class: "assumptions body", onsubmit: (event) => event.preventDefault() }, fields, h("p", { class: "footnote" }, note, advice), restore);
    return card("What if", null, form);
  }

  function render() {
    const title = (/** @type {string} */ note) => h("header", { class: "title" }, h("h1", {}, "Cost"), faint(note));
    if (!report) return h("div", {}, title(""));
    const [priced] = report.priced;
    const { name, date, currency } = priced.rates;
    const advice = "Costs appear once a sandbox has run. A workload can be priced before that, too:";
    const example = snippet("hibernal cost --tasks 20 --active 10m --setup 90s --disk 5GiB");
    const content = priced.workload.workspaces
      ? [tiles(priced), h("div", { class: "columns" }, breakEven(priced), assumptions(priced)), idlers(report), comparison(priced)]
      : h("div", { class: "card" }, empty("Nothing has been measured yet", advice, example));
    return h("div", {}, title(`Rates: ${[name, date].filter(Boolean).join(", ")}`), content, examplePrices({ name, currency, example: report.example }));
  }
  return { title: () => "Cost", load, render, every: 60_000 };
}

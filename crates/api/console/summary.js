// A sandbox's overview: its recovery report, its timeline, its plots and its meters.

import { get } from "./api.js";
import { h, redraw, svg } from "./dom.js";
import { bytes, clock, commandLine, figure, moment, money, sentence, span, words } from "./format.js";
import { legend, plot, roundUp } from "./plot.js";
import { address, banner, card, empty, facts, faint, saveLag, table, when } from "./widgets.js";

const EVENT_PAGE = 1000;
const KEPT_EVENTS = 2000;
const SLOW_REFRESH = 5000;

/** @type {Record<string, string[]>} The events that leave a sandbox in each state. */
const LEADS_TO = {
  running: ["created", "thawed", "restored", "booted"],
  frozen: ["frozen"],
  hibernated: ["hibernated", "stopped", "downloaded", "rolled_back", "reset", "undeleted"],
  archived: ["archived", "recovered", "moved"],
  removed: ["removed", "purged"],
};

/** @param {string} state */
const stateName = (state) => (state === "hibernated" ? "asleep on disk" : state);

/** @type {Record<string, string>} */
const LOSSES = {
  host_lost: "its host was lost",
  host_rebooted: "its host was restarted",
  restore_failed: "its memory could not be restored",
  superseded: "another server took its place",
  cannot_hibernate: "its processes could not be put on disk",
};

/** @param {Recovery} recovery */
function recoveryReport({ at, reason, detail, save }) {
  const onDisk = reason === "host_rebooted" ? "As on the disk; writes that were not synced may be lost." : "As on the disk.";
  const lost = save && !save.memory ? save.commands.map((it) => h("code", { class: "block" }, commandLine(it.argv))) : [];
  const report = facts([
    ["When", moment(at)],
    ["Files", save ? `As of ${moment(save.at)}, from save ${save.id}. Later writes are lost.` : onDisk],
    ["Processes", save?.memory ? "Kept." : "Gone. No command was run again."],
    ["Were running", lost.length > 0 && lost],
    ["Detail", detail],
  ]);
  return banner("warn", `Recovered after ${LOSSES[reason] ?? "its processes died"}`, report);
}

/** @param {Happening[]} events */
function timeline(events) {
  const steps = events.flatMap(({ kind, at }) => {
    const state = Object.keys(LEADS_TO).find((it) => LEADS_TO[it].includes(kind));
    return state ? [{ state, at: Date.parse(at) }] : [];
  });
  if (!steps.length) return [];
  const [start, end] = [steps[0].at, Math.max(Date.now(), steps[steps.length - 1].at + 1)];
  /** @type {Map<string, number>} */
  const totals = new Map();
  const bars = steps.map(({ state, at }, index) => {
    const length = Math.max((steps[index + 1]?.at ?? end) - at, 0);
    totals.set(state, (totals.get(state) ?? 0) + length / 1000);
    const [x, width] = [at - start, length].map((it) => (1000 * it) / (end - start));
    const title = svg("title", {}, `${sentence(stateName(state))} for ${span(length / 1000)} from ${moment(at)}`);
    return svg("rect", { class: state, x: Math.min(x, 998), width: Math.max(width, 2), height: 1 }, title);
  });
  const box = { class: "timeline", viewBox: "0 0 1000 1", preserveAspectRatio: "none", role: "img" };
  return [
    svg("svg", { ...box, "aria-label": "Its states over time" }, bars),
    h("div", { class: "ends faint" }, h("span", {}, moment(start)), h("span", {}, "now")),
    legend([...totals].map(([state, seconds]) => [state, `${stateName(state)} ${span(seconds)}`])),
  ];
}

/**
 * @param {Sandbox} sandbox
 * @param {Sample[]} samples
 */
function plots(sandbox, samples) {
  if (samples.length < 2) {
    const advice = "A sample is taken every 5 seconds while the sandbox runs, and kept for an hour or until it leaves memory.";
    return empty(sandbox.state === "running" ? "Taking the first samples" : "No samples while it sleeps", advice);
  }
  const binary = (/** @type {number} */ most) => 2 ** Math.ceil(Math.log2(Math.max(most, 1 << 20)));
  /** @type {[string, (sample: Sample) => number, (most: number) => number, (y: number) => string, string][]} */
  const kinds = [
    ["CPU", (it) => it.cpu_percent, () => 100, (y) => `${figure(y)}%`, ` of ${sandbox.cpus} vCPU`],
    ["Memory", (it) => it.memory_used_bytes, binary, bytes, ` of ${bytes(sandbox.memory_bytes)}`],
    ["Disk", (it) => it.disk_used_bytes, binary, bytes, ` of ${bytes(sandbox.disk_bytes)}`],
    ["Save lag", (it) => it.save_lag_seconds ?? 0, (most) => roundUp(Math.max(most, 4)), span, ""],
  ];
  const figures = kinds.slice(0, sandbox.save_lag_seconds === null ? 3 : 4).map(([name, read, scale, showY, limit]) => {
    const points = samples.map((it) => /** @type {[number, number]} */ ([Date.parse(it.at), read(it)]));
    const [first, last] = [points[0], points[points.length - 1]];
    const [top, now] = [scale(Math.max(...points.map(([, y]) => y))), showY(last[1]) + limit];
    const lines = [{ name: "persistent", points }];
    const drawn = plot({ label: `${name}, now ${now}`, lines, size: [360, 120], xs: [first[0], last[0]], top, showX: clock, showY });
    return h("figure", {}, h("figcaption", {}, name, faint(now)), drawn);
  });
  return h("div", { class: "plots" }, figures);
}

/** @param {Sandbox} it */
const details = (it) =>
  facts([
    ["Id", h("code", {}, it.id)],
    ["Template", `${it.template}, ${it.isolation}`],
    ["Owner", it.owner],
    ["Worker of", it.parent && h("a", { href: address(it.parent), class: "mono" }, it.parent)],
    ["Created", when(it.created_at)],
    ["Size", `${it.cpus} vCPU, ${bytes(it.memory_bytes)}`],
    ["Disk", `${bytes(it.disk_used_bytes ?? 0)} of ${bytes(it.disk_bytes)}`],
    ["Memory image", it.memory_image_bytes !== null && bytes(it.memory_image_bytes)],
    ["Save lag", saveLag(it)],
    ["Last save", it.saved_at && when(it.saved_at)],
    ["Sleeps", it.awake?.until ? when(it.awake.until) : it.idle_seconds ? `after ${span(it.idle_seconds)} idle` : "only when paused"],
    ["Deadline", it.deadline && when(it.deadline)],
    ["Expires", it.expires_at && when(it.expires_at)],
    ["Metadata", Object.keys(it.metadata).length > 0 && Object.entries(it.metadata).map((pair) => h("code", { class: "block" }, pair.join("=")))],
  ]);

/** @param {UsageReport} report */
const meters = ({ total: { usage, cost }, pricing }) =>
  facts([
    ["Cost", [h("strong", {}, money(cost.total, pricing.currency)), pricing.example && h("div", { class: "detail" }, "at example prices")]],
    ["Active", span(usage.active_seconds)],
    ["Of that, set-up", usage.setup_seconds > 0 && span(usage.setup_seconds)],
    ["Waiting", span(usage.waiting_seconds)],
    ["Asleep", span(usage.frozen_seconds + usage.asleep_seconds + usage.archived_seconds)],
    ["CPU used", `${span(usage.cpu_used_seconds)} of ${span(usage.cpu_requested_seconds)}`],
    ["Sent out", bytes(usage.egress_bytes)],
    ["Store requests", usage.store_writes > 0 && figure(usage.store_reads + usage.store_writes)],
  ]);

/** @returns {Tab} */
export function summary() {
  /** @type {Happening[]} */
  let events = [];
  /** @type {Sample[]} */
  let samples = [];
  /** @type {UsageReport | undefined} */
  let usage;
  let [shown, refreshed] = [8, -Infinity];

  /** @param {string} id */
  async function loadEvents(id) {
    for (let more = EVENT_PAGE; more === EVENT_PAGE; ) {
      /** @type {Happening[]} */
      const page = await get(["sandboxes", id, "events"], { after: events.at(-1)?.sequence, limit: EVENT_PAGE });
      const last = events.at(-1)?.sequence ?? 0;
      [events, more] = [[...events, ...page.filter((it) => it.sequence > last)].slice(-KEPT_EVENTS), page.length];
    }
  }

  /** @param {Sandbox} sandbox */
  async function loadFigures({ id, state }) {
    if (performance.now() < refreshed + SLOW_REFRESH) return;
    const sampled = state === "running" || state === "frozen" ? get(["sandboxes", id, "metrics"]) : [];
    [samples, usage] = await Promise.all([sampled, get(["usage"], { sandbox: id })]);
    refreshed = performance.now();
  }

  function log() {
    const row = (/** @type {Happening} */ it) => {
      const cause = it.reason === "requested" ? (it.by ?? "") : words(it.reason);
      return { key: String(it.sequence), cells: [sentence(words(it.kind)), cause, h("span", { class: "wrap" }, it.detail), when(it.at)] };
    };
    const more = h("button", { onclick: () => ((shown += 100), redraw()) }, "Show earlier events");
    const rows = events.slice(-shown).reverse().map(row);
    return [table("Events", ["Event", "Cause", "Detail", ">When"], rows), events.length > shown && h("footer", {}, more)];
  }

  return {
    load: async (sandbox) => void (await Promise.all([loadEvents(sandbox.id), loadFigures(sandbox)])),
    render: (sandbox) =>
      h(
        "div",
        {},
        sandbox.recovery && recoveryReport(sandbox.recovery),
        h(
          "div",
          { class: "columns" },
          h("div", {}, card("Timeline", null, h("div", { class: "body" }, timeline(events))), card("Resources", null, plots(sandbox, samples)), card("Events", null, log())),
          h("div", {}, card("Details", null, details(sandbox)), usage && card("Last 30 days", null, meters(usage))),
        ),
      ),
  };
}

// Line plots.

import { h, svg } from "./dom.js";

/**
 * @typedef {object} Plot
 * @property {string} label What it shows, for those who cannot see it.
 * @property {{ name: string, points: [number, number][] }[]} lines The name is also the class.
 * @property {[number, number]} size
 * @property {number[]} xs Where the axis is labelled, from its start to its end.
 * @property {number} top
 * @property {(x: number) => string} showX
 * @property {(y: number) => string} showY
 * @property {{ x: number, text: string }[]} [marks]
 */

/**
 * The next number whose half and quarters are round too.
 * @param {number} amount
 */
export function roundUp(amount) {
  const power = 10 ** Math.floor(Math.log10(amount || 1));
  return power * ([1, 1.2, 1.6, 2, 2.4, 3.2, 4, 6, 8].find((step) => step * power >= amount) ?? 10);
}

/** @param {Plot} plot */
export function plot({ label, lines, size: [width, height], xs, top, showX, showY, marks = [] }) {
  const [left, right, ceiling, floor] = [62, width - 10, marks.length ? 40 : 10, height - 22];
  const [first, last] = [xs[0], xs[xs.length - 1]];
  const x = (/** @type {number} */ at) => left + ((at - first) / (last - first || 1)) * (right - left);
  const y = (/** @type {number} */ amount) => floor - (amount / top) * (floor - ceiling);
  const anchor = (/** @type {number} */ at) => (x(at) < left + 40 ? "start" : x(at) > right - 60 ? "end" : "middle");

  const levels = (height > 200 ? [0, 0.25, 0.5, 0.75, 1] : [0, 0.5, 1]).flatMap((share) => [
    svg("line", { class: "grid", x1: left, x2: right, y1: y(share * top), y2: y(share * top) }),
    svg("text", { x: left - 8, y: y(share * top) + 4, "text-anchor": "end" }, showY(share * top)),
  ]);
  const places = xs.map((at) => svg("text", { x: x(at), y: height - 5, "text-anchor": anchor(at) }, showX(at)));
  const flags = marks.flatMap(({ x: at, text }, row) => [
    svg("line", { class: "mark", x1: x(at), x2: x(at), y1: 17 + 16 * row, y2: floor }),
    svg("text", { class: "flag", x: x(at), y: 12 + 16 * row, "text-anchor": anchor(at) }, text),
  ]);
  const paths = lines.flatMap(({ name, points }) => {
    const along = points.map(([at, amount]) => `${x(at).toFixed(1)},${y(amount).toFixed(1)}`).join(" ");
    const under = `${left},${floor} ${along} ${right},${floor}`;
    return [
      lines.length === 1 && svg("polygon", { class: `area ${name}`, points: under }),
      svg("polyline", { class: `line ${name}`, points: along }),
    ];
  });
  const box = { class: "plot", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label };
  return svg("svg", box, levels, places, flags, paths);
}

/** @param {[string, string][]} entries Classes, and their text. */
export const legend = (entries) =>
  h("ul", { class: "legend" }, entries.map(([name, text]) => h("li", { class: name }, text)));

// Line charts of the sampler's history.

import { h, render } from "./dom.js";
import { clock } from "./format.js";

/** @typedef {{name?: string, points: Series}} Line */

const WIDTH = 600;
const HEIGHT = 100;

/** @param {Series} points */
export function latest(points) {
  return points.at(-1)?.[1] ?? null;
}

/** @param {Series} points The times and the top value that a plot of them spans. */
function extent(points) {
  const times = points.map(([time]) => time);
  const top = Math.max(0, ...points.map(([, value]) => value ?? 0));
  return { from: Math.min(...times), to: Math.max(...times), top };
}

/**
 * Each line and the area under it, with a gap where a value is unknown.
 * @param {Series[]} lines
 */
function paths(lines) {
  const { from, to, top } = extent(lines.flat());
  const x = (/** @type {number} */ time) => (((time - from) / (to - from || 1)) * WIDTH).toFixed(1);
  const y = (/** @type {number} */ value) => (HEIGHT * (1 - value / (top || 1))).toFixed(1);
  return lines.map((points, index) => {
    /** @type {[string, string][][]} */
    const runs = [[]];
    for (const [time, value] of points) {
      if (value === null) runs.push([]);
      else runs.at(-1)?.push([x(time), y(value)]);
    }
    const drawn = runs.filter((run) => run.length > 0);
    const line = drawn.map((run) => `M${run.join("L")}h0`);
    const area = drawn.map((run) => `M${run[0][0]},${HEIGHT}L${run.join("L")}V${HEIGHT}Z`);
    return [
      h("path", { class: `area series-${index}`, d: area.join("") }),
      h("path", { class: `line series-${index}`, d: line.join("") }),
    ];
  });
}

/**
 * @param {Series[]} lines
 * @param {Record<string, unknown>} attributes
 */
function plot(lines, attributes) {
  const stretched = { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none" };
  return h("svg", { ...stretched, ...attributes }, paths(lines));
}

/** @param {Series} points A chart of a word's size, without axes. */
export function sparkline(points) {
  return plot([points], { class: "sparkline", "aria-hidden": "true" });
}

/**
 * @param {Series} points
 * @param {number} time
 */
function valueAt(points, time) {
  return points.findLast(([at]) => at <= time)?.[1] ?? null;
}

/**
 * A chart whose caption has the latest values, or those under the pointer.
 * @param {string} title
 * @param {(value: number | null) => string} format
 * @param {Line[]} lines
 */
export function chart(title, format, ...lines) {
  const series = lines.map((line) => line.points);
  const { from, to, top } = extent(series.flat());
  /** @param {number} time */
  const readout = (time) => [
    time < to && h("small", {}, clock(time * 1000)),
    lines.map(({ name, points }, index) => [
      name && h("small", { class: `legend series-${index}` }, name),
      h("strong", {}, format(valueAt(points, time))),
    ]),
  ];
  /** @param {PointerEvent} event */
  const follow = ({ type, currentTarget, clientX }) => {
    const target = /** @type {Element} */ (currentTarget);
    const { left, width } = target.getBoundingClientRect();
    const share = type === "pointerleave" ? 1 : Math.max(0, (clientX - left) / width);
    const caption = target.closest("figure")?.querySelector(".readout");
    if (caption) render(caption, readout(from + share * (to - from)));
  };
  const label = `${title}, at most ${format(top)}`;
  const attributes = { role: "img", "aria-label": label };
  const axis = [clock(from * 1000), clock(to * 1000)];
  return h(
    "figure",
    { class: "card chart" },
    h("figcaption", {}, h("span", {}, title), h("span", { class: "readout" }, readout(to))),
    h("div", { class: "peak" }, format(top)),
    plot(series, { ...attributes, onpointermove: follow, onpointerleave: follow }),
    h(
      "div",
      { class: "axis" },
      (to > from ? axis : ["Collecting samples…"]).map((text) => h("span", {}, text)),
    ),
  );
}

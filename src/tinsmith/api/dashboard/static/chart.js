// One figure of several runs, drawn with uPlot. Below it stand the values under the pointer, or else the last ones.

import { element, muted, show } from "./dom.js";
import { duration, number, whole } from "./format.js";

const HEIGHT = 190;
const MOST_DOTS = 40;
const FONT = "11px system-ui, sans-serif";
const WHOLE_STEPS = Array.from({ length: 16 }, (_, power) => [1, 2, 5].map((digit) => digit * 10 ** power)).flat();
const CLOCK_STEPS = [0.01, 0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600, 43200];
/** The pointer shows in every chart, but a drag belongs to the one that it began in. */
const SHARED_POINTER = { key: "figures", filters: { pub: (type) => type === "mousemove" || type === "mouseleave" } };
const AXES = {
  step: { spell: number, incrs: WHOLE_STEPS },
  tokens: { spell: number, incrs: WHOLE_STEPS },
  time: { spell: duration, incrs: [...CLOCK_STEPS, ...WHOLE_STEPS.map((days) => 86400 * days)] },
};

/** uPlot's own logarithmic axis spans whole powers of ten, and rules every digit between them. */
const LOG_SCALE = { distr: 3, range: (_, low, high) => (low === null ? [1, 10] : [low / 1.15, high * 1.15]) };
const LOG_AXIS = { splits: (_, __, low, high) => logTicks(low, high), filter: (_, ticks) => ticks };
const PLAIN_SCALE = { range: (_, low, high) => (low || high ? uPlot.rangeNum(low, high, 0.1, true) : [0, 1]) };

function logTicks(low, high) {
  const powers = Math.log10(high) - Math.log10(low);
  let digits = [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8];
  if (powers > 0.8) digits = powers > 2.5 ? [1] : [1, 2, 5];
  const stride = Math.ceil(powers / 6) || 1;
  const ticks = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.min(308, Math.log10(high)); power += stride) {
    ticks.push(...digits.map((digit) => digit * 10 ** power));
  }
  return ticks.filter((tick) => tick >= low && tick <= high);
}

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

/**
 * A line is a run's `name`, the number of its `colour`, and the arrays `x`, `step`, `value` and `smoothed`, in which
 * null is a gap. The `look` has the axis `x`, the zoom's `start` and `stop`, and `log` and `smooth`.
 */
export class Chart {
  #area = element("div", { className: "plot", role: "img" });
  #readouts = element("div", { className: "readouts" });
  #plot = null;
  #layout = null;
  #lines = [];
  #look = null;
  #onZoom;

  constructor({ name, title, meaning }, onZoom) {
    this.#onZoom = onZoom;
    this.#area.ariaLabel = title;
    const caption = element("figcaption", {}, element("b", {}, title), muted(meaning));
    this.element = element("figure", { className: "card" }, caption, this.#area, this.#readouts);
    this.element.dataset.figure = name;
    this.#area.ondblclick = () => onZoom(null, null);
    new ResizeObserver(() => this.#resize()).observe(this.#area);
  }

  #resize() {
    if (this.#plot && this.#plot.width !== this.#size().width) this.#plot.setSize(this.#size());
  }

  #size() {
    return { width: Math.max(100, this.#area.clientWidth), height: HEIGHT };
  }

  draw(lines, look) {
    this.#lines = lines.filter((line) => line.x.length);
    this.#look = look;
    if (!this.#lines.length) return this.clear();
    const drawable = (values) => values.map((value) => (look.log && value <= 0 ? null : value));
    const data = uPlot.join(this.#lines.map((line) => [line.x, drawable(line.value), drawable(line.smoothed)]));
    const series = this.#lines.flatMap((line) => this.#series(line));
    const layout = JSON.stringify([series, look.x, look.log]);
    if (layout === this.#layout) {
      this.#plot.setData(data);
    } else {
      this.#plot?.destroy();
      this.#plot = new uPlot(this.#options(series), data, this.#area);
      this.#layout = layout;
    }
    this.#showValues();
  }

  clear() {
    this.#plot?.destroy();
    this.#plot = null;
    this.#layout = null;
    show(this.#readouts);
  }

  /** The plain values stay faintly visible behind the smoothed ones, so that smoothing hides no spike. */
  #series(line) {
    const stroke = colour(`run-${line.colour}`);
    const dots = { show: line.x.length <= MOST_DOTS, size: 4, fill: stroke };
    return [
      { stroke, width: 1, alpha: 0.25, show: this.#look.smooth, points: { show: false } },
      { stroke, width: 1.6, points: dots },
    ];
  }

  #options(series) {
    const { log } = this.#look;
    const { spell, incrs } = AXES[this.#look.x];
    const axis = { stroke: colour("muted"), font: FONT, ticks: { show: false }, gap: 6 };
    const grid = { stroke: colour("rule"), width: 1 };
    const labels = (spelling) => (_, ticks) => ticks.map((tick) => (tick === null ? "" : spelling(tick)));
    return {
      ...this.#size(),
      padding: [8, 18, 0, 0],
      legend: { show: false },
      series: [{}, ...series],
      scales: { x: { time: false, range: (plot) => this.#range(plot.data[0]) }, y: log ? LOG_SCALE : PLAIN_SCALE },
      axes: [
        { ...axis, grid: { show: false }, size: 24, space: 60, incrs, values: labels(spell) },
        { ...axis, grid, size: 62, values: labels(number), ...(log && LOG_AXIS) },
      ],
      cursor: { y: false, points: { show: false }, drag: { setScale: false, dist: 5 }, sync: SHARED_POINTER },
      hooks: { setCursor: [() => this.#showValues()], setSelect: [(plot) => this.#zoom(plot)] },
    };
  }

  #range(xs) {
    const start = this.#look.start ?? xs[0];
    const stop = this.#look.stop ?? xs.at(-1);
    return start < stop ? [start, stop] : [start - 1, start + 1];
  }

  #zoom(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ left: 0, top: 0, width: 0, height: 0 }, false);
    if (width) this.#onZoom(plot.posToVal(left, "x"), plot.posToVal(left + width, "x"));
  }

  #showValues() {
    const pointer = this.#plot?.cursor.left;
    const at = pointer >= 0 ? this.#plot.posToVal(pointer, "x") : (this.#look.stop ?? Infinity);
    show(this.#readouts, ...this.#lines.map((line) => readout(line, nearest(line.x, at))));
  }
}

function nearest(xs, at) {
  const after = xs.findIndex((x) => x >= at);
  if (after < 0) return xs.length - 1;
  return after > 0 && at - xs[after - 1] < xs[after] - at ? after - 1 : after;
}

function readout(line, index) {
  const value = line.smoothed[index];
  const properties = { className: `readout swatch run-${line.colour}`, title: line.name };
  return element("span", properties, value === null ? "not finite" : number(value), muted(` at step ${whole(line.step[index])}`));
}

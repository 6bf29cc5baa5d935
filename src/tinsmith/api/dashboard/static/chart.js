// Line charts in SVG. A point is [x, y], and a y of null is a gap.

import { element, number } from "./dom.js";

const HEIGHT = 200;
const MARGIN = { left: 54, right: 14, top: 10, bottom: 22 };

function shape(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const scale = (low, high, start, end) => (value) => start + ((value - low) / (high - low || 1)) * (end - start);

/** Round values that enclose the range. */
function ticks(low, high, count, leastStep = 0) {
  if (high - low <= Math.abs(high) * 4e-3) {
    const padding = Math.abs(high) / 10 || 1;
    [low, high] = [low - padding, high + padding];
  }
  const rough = Math.max(leastStep, (high - low) / count);
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = unit * [1, 2, 5, 10].find((factor) => factor * unit >= rough);
  const first = Math.floor(low / step);
  return Array.from({ length: Math.ceil(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

function line(points, x, y) {
  // With round caps, the "h0" makes a dot of a point that has no neighbour.
  const piece = ([at, value], i) => {
    if (value === null) return "";
    const place = `${x(at).toFixed(1)} ${y(value).toFixed(1)}`;
    return i && points[i - 1][1] !== null ? `L${place}` : `M${place}h0`;
  };
  return shape("path", { class: "line", d: points.map(piece).join("") });
}

export function sparkline(points) {
  const x = scale(points[0][0], points.at(-1)[0], 1, 99);
  const y = scale(0, Math.max(...points.map(([, value]) => value)), 22, 2);
  return shape("svg", { viewBox: "0 0 100 24", preserveAspectRatio: "none", "aria-hidden": true }, line(points, x, y));
}

/** A curve over optimiser steps. Its caption gives the value under the pointer, or else the latest. */
export class Chart {
  #points = [];
  #pointer = null;
  #readout = element("span", { className: "readout" });
  #svg = shape("svg", { height: HEIGHT, role: "img" });

  constructor(figure) {
    this.#svg.ariaLabel = `${figure.querySelector("b").textContent} by step`;
    figure.querySelector("figcaption").append(this.#readout);
    figure.append(this.#svg);
    const point = (at) => {
      this.#pointer = at;
      this.draw();
    };
    this.#svg.onpointermove = (event) => point(event.clientX - this.#svg.getBoundingClientRect().left);
    this.#svg.onpointerleave = () => point(null);
    new ResizeObserver(() => this.draw()).observe(figure);
  }

  draw(points = this.#points) {
    this.#points = points;
    if (!points.length) {
      this.#readout.textContent = "no steps yet";
      return this.#svg.replaceChildren();
    }
    const values = points.map(([, value]) => value).filter((value) => value !== null);
    const levels = values.length ? ticks(Math.min(...values), Math.max(...values), 4) : [0, 1];
    const [lastStep, right, bottom] = [points.at(-1)[0], this.#svg.clientWidth - MARGIN.right, HEIGHT - MARGIN.bottom];
    const x = scale(0, lastStep, MARGIN.left, right);
    const y = scale(levels[0], levels.at(-1), bottom, MARGIN.top);
    const steps = ticks(0, lastStep, 5, 1).filter((step) => step <= lastStep);
    const distance = ([step]) => Math.abs(x(step) - (this.#pointer ?? right));
    const [step, value] = points.reduce((best, point) => (distance(point) < distance(best) ? point : best));
    this.#readout.textContent = `${value === null ? "no value" : number(value)} at step ${step}`;
    this.#svg.replaceChildren(
      ...levels.map((level) => shape("path", { class: "rule", d: `M${MARGIN.left} ${y(level)}H${right}` })),
      ...levels.map((level) => shape("text", { class: "y", x: MARGIN.left - 8, y: y(level) + 4 }, number(level))),
      ...steps.map((at) => shape("text", { class: "x", x: x(at), y: HEIGHT - 4 }, number(at))),
      line(points, x, y),
      ...(value === null ? [] : [shape("circle", { cx: x(step), cy: y(value), r: 3.5 })]),
    );
  }
}

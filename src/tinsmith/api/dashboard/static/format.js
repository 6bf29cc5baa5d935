// Spelling numbers, sizes and times.

const compactFormat = onFirstUse(() => new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 }));
const wholeFormat = onFirstUse(() => new Intl.NumberFormat("en"));
const momentFormat = onFirstUse(() => new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" }));
const UNITS = [
  ["d", 86400],
  ["h", 3600],
  ["min", 60],
];

/** A browser takes long over its first formats, which would hold up the page's first request. */
function onFirstUse(make) {
  let made;
  return () => (made ??= make());
}

export function number(value) {
  const size = Math.abs(value);
  if (value && (size < 1e-3 || size >= 1e15)) return Number(value.toPrecision(4)).toExponential();
  return compactFormat().format(value);
}

export const whole = (value) => wholeFormat().format(value);

export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, value)) / 3));
  return `${Number((value / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export const moment = (text) => momentFormat().format(new Date(text));

export function duration(seconds, digits = 3) {
  const [unit, length] = UNITS.find(([, length]) => seconds >= 2 * length) ?? ["s", 1];
  return `${Number((seconds / length).toPrecision(digits))} ${unit}`;
}

export function ago(text) {
  const seconds = Math.max(0, (Date.now() - new Date(text)) / 1000);
  const [unit, length] = UNITS.find(([, length]) => seconds >= length) ?? ["s", 1];
  return `${Math.floor(seconds / length)} ${unit} ago`;
}

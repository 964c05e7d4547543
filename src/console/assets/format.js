// Numbers, sizes and times as people read them. An unknown value is a dash.

const UNKNOWN = "–";
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
/** @type {[string, number][]} */
const TIME_UNITS = [
  ["d", 86_400_000],
  ["h", 3_600_000],
  ["min", 60_000],
  ["s", 1000],
];

/**
 * @param {(value: number) => string} format
 * @returns {(value: number | null) => string}
 */
function orUnknown(format) {
  return (value) => (value === null ? UNKNOWN : format(value));
}

/** @param {string | number | null} value */
export const plain = (value) => value ?? UNKNOWN;

export const count = orUnknown(WHOLE.format);

export const short = orUnknown(SHORT.format);

export const perSecond = orUnknown((value) => `${SHORT.format(value)}/s`);

export const size = orUnknown((bytes) => {
  const power = Math.max(0, Math.floor(Math.log2(bytes) / 10));
  const scaled = bytes / 1024 ** power;
  return `${scaled.toFixed(power > 0 && scaled < 100 ? 1 : 0)} ${SIZE_UNITS[power]}`;
});

/** The two largest units. */
export const duration = orUnknown((ms) => {
  if (ms === 0) return "0 s";
  const first = TIME_UNITS.findIndex(([, unit]) => ms >= unit);
  if (first < 0) return `${Number(ms.toPrecision(3))} ms`;
  let rest = ms;
  const parts = TIME_UNITS.slice(first, first + 2).map(([name, unit]) => {
    const whole = Math.floor(rest / unit);
    rest %= unit;
    return whole > 0 ? `${whole} ${name}` : "";
  });
  return parts.join(" ").trim();
});

export const seconds = orUnknown((value) => duration(value * 1000));

/**
 * @param {number} number
 * @param {string} noun
 */
export function counted(number, noun) {
  return `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
}

/** @param {number} ms The local time of day. */
export function clock(ms) {
  return new Date(ms).toLocaleTimeString("en-GB");
}

/** @param {string} ms A record's timestamp in UTC, or as it is if it is no date. */
export function timestamp(ms) {
  const date = new Date(Number(ms));
  const isDate = Number(ms) >= 0 && !Number.isNaN(date.getTime());
  return isDate ? date.toISOString().replace("T", " ").replace("Z", "") : ms;
}

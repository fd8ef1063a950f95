// Amounts and times, for people.

const FIGURE = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });

/** @param {number} amount */
export const figure = (amount) => FIGURE.format(amount < 100 ? amount : Math.round(amount));

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), 4);
  return `${figure(count / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

/** @param {number} seconds */
export function span(seconds) {
  if (seconds > 0 && seconds < 1) return `${Math.ceil(seconds * 1000)} ms`;
  if (seconds < 90) return `${figure(seconds)} s`;
  if (seconds < 5400) return `${figure(seconds / 60)} min`;
  return seconds < 172800 ? `${figure(seconds / 3600)} h` : `${figure(seconds / 86400)} d`;
}

/** @type {Map<string, Intl.NumberFormat>} */
const currencies = new Map();

/**
 * @param {number} amount
 * @param {string} currency
 * @returns {string}
 */
export function money(amount, currency) {
  if (amount > 0 && amount < 0.0001) return `< ${money(0.0001, currency)}`;
  const digits = amount > 0 && amount < 0.1 ? 4 : 2;
  // Making a format takes far longer than using one.
  const format =
    currencies.get(currency + digits) ??
    new Intl.NumberFormat("en", { style: "currency", currency, minimumFractionDigits: digits, maximumFractionDigits: digits });
  currencies.set(currency + digits, format);
  return format.format(amount);
}

const RELATIVE = new Intl.RelativeTimeFormat("en");

/** @param {string} time */
export function ago(time) {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  /** @type {[number, Intl.RelativeTimeFormatUnit][]} */
  const units = [[86400, "day"], [3600, "hour"], [60, "minute"], [1, "second"]];
  const unit = units.find(([size]) => Math.abs(seconds) >= Math.max(size, 5));
  return unit ? RELATIVE.format(Math.trunc(seconds / unit[0]), unit[1]) : seconds > 1 ? "in a moment" : "just now";
}

/** @type {Intl.DateTimeFormat | undefined} The first takes long to make, and the list needs none. */
let absolute;

/** @param {string | number} time */
export const moment = (time) => (absolute ??= new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" })).format(new Date(time));

/** @param {number} time */
export const clock = (time) => new Date(time).toLocaleTimeString();

/** @param {string} name */
export const words = (name) => name.replaceAll("_", " ");

/** @param {string} text */
export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/**
 * As it would be typed in a shell.
 * @param {string[]} argv
 */
export function commandLine(argv) {
  const isScript = /(^|\/)(ba)?sh$/.test(argv[0] ?? "") && argv.length <= 4 && /^-l?c$/.test(argv.at(-2) ?? "");
  const quote = (/** @type {string} */ it) => (/^[\w./:=@,+%-]+$/.test(it) ? it : `'${it.replaceAll("'", "'\\''")}'`);
  return isScript ? String(argv.at(-1)) : argv.map(quote).join(" ");
}

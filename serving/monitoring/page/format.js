// Numbers as people read them.

export const number = (value) =>
  value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 1 : 0 });

export const percent = (share) => `${number(100 * share)}%`;

export const duration = (seconds) =>
  seconds < 1 ? `${number(1000 * seconds)} ms` : `${number(seconds)} s`;

export const count = (value, one, many = `${one}s`) =>
  `${number(value)} ${value === 1 ? one : many}`;

export function bytes(value) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(value, 1)) / 3));
  return `${number(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

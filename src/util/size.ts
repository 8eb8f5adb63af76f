import { checkInteger, show } from "./check.ts";

export const KiB = 2 ** 10;
export const MiB = 2 ** 20;
export const GiB = 2 ** 30;
/** The least page of most GPUs. Code that has a driver to ask uses its granularity instead. */
export const USUAL_PAGE_BYTES = 2 * MiB;
/** CUDA's memory pools grow in steps of this. */
export const POOL_STEP_BYTES = 32 * MiB;

const SIZE = /^\s*(\d+(?:\.\d*)?|\.\d+)\s*(?:(%)|([kmgt])(ib|b)?|b)?\s*$/i;

/** Bytes from a number or from text. KiB and a bare K are powers of 1024, KB of 1000; % is a share of `whole`. */
export function parseSize(what: string, value: unknown, whole?: number): number {
  if (typeof value === "number") return checkInteger(what, value);
  const forms = `a number of bytes or text such as "512MiB"${whole === undefined ? "" : ' or "80%"'}`;
  if (typeof value !== "string") throw new TypeError(`${what} must be ${forms}, not ${show(value)}`);
  const [, digits, percent, prefix, suffix] = SIZE.exec(value) ?? [];
  const amount = Number(digits);
  if (percent && whole !== undefined) {
    if (amount > 100) throw new RangeError(`${what} cannot be more than 100%, but is ${show(value)}`);
    return Math.floor(whole * amount / 100);
  }
  if (digits === undefined || percent || (!prefix && !Number.isInteger(amount))) {
    throw new RangeError(`${what} must be ${forms}, not ${show(value)}`);
  }
  const power = prefix ? "kmgt".indexOf(prefix.toLowerCase()) + 1 : 0;
  const bytes = Math.round(amount * (suffix?.toLowerCase() === "b" ? 1000 : 1024) ** power);
  if (!Number.isSafeInteger(bytes)) throw new RangeError(`${what} must be under 2^53 bytes, not ${show(value)}`);
  return bytes;
}

export function formatSize(bytes: number): string {
  if (bytes < 1024) return `${bytes} B`;
  let power = 1;
  // What would round up to 1024.00 of one unit is 1.00 of the next.
  while (power < 5 && Math.round(100 * bytes / 1024 ** power) >= 102400) power++;
  return `${(bytes / 1024 ** power).toFixed(2)} ${"KMGTP"[power - 1]}iB`;
}

export function roundDown(value: number, step: number): number {
  return Math.floor(value / step) * step;
}

export function roundUp(value: number, step: number): number {
  return Math.ceil(value / step) * step;
}

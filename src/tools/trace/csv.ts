// Text as loggers and spreadsheets write it: encodings, line ends, quotes and the spellings of a number.
import { show } from "../../util/check.ts";
import { RecordingError } from "../analysis/recording.ts";
import { loadPackage } from "./load_package.ts";

/** A number that is all there, but no longer exact. Unlike other damage, a line being cut off cannot explain it. */
export class LostDigitsError extends RecordingError {}

const MAX_LINE = 1_000_000;
const CHUNK = 2 ** 20;

export function encodingOf(bytes: Uint8Array): string {
  if ((bytes[0] === 0xff && bytes[1] === 0xfe) || (bytes[0] > 0 && bytes[1] === 0 && bytes[3] === 0)) return "utf-16le";
  return (bytes[0] === 0xfe && bytes[1] === 0xff) || (bytes[0] === 0 && bytes[1] > 0 && bytes[2] === 0)
    ? "utf-16be"
    : "utf-8";
}

/** Calls back with each line, its number, and whether a line end follows it. A log may be too long for one string. */
export function eachLine(bytes: Uint8Array, visit: (line: string, number: number, ended: boolean) => void): void {
  const decoder = new TextDecoder(encodingOf(bytes));
  let rest = "";
  let number = 0;
  for (let at = 0; at < bytes.length; at += CHUNK) {
    const more = at + CHUNK < bytes.length;
    const text = rest + decoder.decode(bytes.subarray(at, at + CHUNK), { stream: more });
    // A CR at a chunk's end may be half of a CRLF.
    const held = more && text.endsWith("\r") ? "\r" : "";
    const lines = (held ? text.slice(0, -1) : text).split(text.includes("\r") ? /\r?\n|\r/ : "\n");
    rest = lines.pop()! + held;
    for (const line of lines) visit(line, ++number, true);
    if (rest.length > MAX_LINE) throw new RecordingError(`Line ${number + 1} is longer than ${MAX_LINE} characters`);
  }
  if (rest !== "") visit(rest, ++number, false);
}

/** Gives a line's fields, not trimmed. */
export type Splitter = (line: string) => string[];

/** A quoted field and the spaces that line it up, which CSV itself does not allow. */
const PADDED = /(?<! ) *("[^"]*") */g;

/** A splitter for each delimiter. They take one line at a time, so that a stray quote cannot swallow the next rows. */
export async function loadSplitters<D extends string>(delimiters: readonly D[]): Promise<Record<D, Splitter>> {
  const { dsvFormat } = await loadPackage("a log", "d3-dsv", import("d3-dsv"));
  const entries = delimiters.map((delimiter): [D, Splitter] => {
    const { parseRows } = dsvFormat(delimiter);
    return [delimiter, (line) => parseRows(line.includes(" ") ? line.replace(PADDED, "$1") : line)[0] ?? []];
  });
  return Object.fromEntries(entries) as Record<D, Splitter>;
}

const FIX = "Use the original log, or save the column as whole numbers.";

/** Reads a column of whole numbers, however a spreadsheet spells them. Throws if digits were lost or are in doubt. */
export function wholeNumberColumn(what: string): (text: string) => number {
  let thousands: string | undefined;
  let decimals: string | undefined;
  return (text) => {
    const plain = /^\d+$/.test(text);
    const value = plain ? Number(text) : parseFormatted(what, text);
    if (!Number.isSafeInteger(value)) {
      throw new RecordingError(`${what} ${show(text)} is too large; the most is 2^53 - 1`);
    }
    if (plain) return value;
    if (/^\d{1,3}[.,]000$/.test(text)) thousands = text;
    else if (/^\d{4,}[.,]000$/.test(text)) decimals = text;
    if (thousands === undefined || decimals === undefined) return value;
    throw new LostDigitsError(
      `${what} ${show(thousands)} is ambiguous in a column that also has ${show(decimals)}. ${FIX}`,
    );
  };
}

function parseFormatted(what: string, text: string): number {
  const [, whole, fraction = "", exponent] = /^(\d+)(?:[.,](\d+))?e\+?(\d+)$/i.exec(text) ?? [];
  if (whole !== undefined) {
    if (fraction.length < Number(exponent)) {
      throw new LostDigitsError(
        `${what} ${show(text)} was rounded, as by a spreadsheet, and its digits are lost. ${FIX}`,
      );
    }
    const value = Number(`${whole}.${fraction}e${exponent}`);
    if (Number.isInteger(value)) return value;
  }
  const grouped = /^[1-9]\d{0,2}(?:([,.\s'’_])\d{3})(?:\1\d{3})*(?=(?:[.,]0{1,2})?$)/.exec(text);
  const digits = grouped?.[0].replace(/\D/g, "") ?? /^\+?(\d+)(?:[.,]0*)?$/.exec(text)?.[1];
  if (digits === undefined) throw new RecordingError(`${what} ${show(text)} is not a whole number of bytes`);
  return Number(digits);
}

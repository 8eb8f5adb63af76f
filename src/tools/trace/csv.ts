// Text as loggers and spreadsheets write it: lines, fields and the spellings of a number.
import { createInterface } from "node:readline";
import { Readable } from "node:stream";
import { show } from "../../util/check.ts";
import { formatSize, MiB } from "../../util/size.ts";
import { formatCount } from "../../util/table.ts";
import { MAX_EVENTS, RecordingError } from "../analysis/recording.ts";
import { loadPackage } from "./load_package.ts";
import { chunksOf, type Source } from "./source.ts";

/** Damage that a cut-off line cannot explain, so it is an error on the last line too. */
export class AlteredLogError extends RecordingError {}

const MAX_LINE_BYTES = MiB;

function count(bytes: Uint8Array, char: string): number {
  const byte = char.charCodeAt(0);
  let found = 0;
  for (let at = bytes.indexOf(byte); at >= 0; at = bytes.indexOf(byte, at + 1)) found++;
  return found;
}

/** Which limit on lines a file is past, if any. Counting is far quicker than parsing, and keeps nothing. */
export async function exceededLineLimit(source: Source): Promise<string | undefined> {
  let lines = 0;
  let length = 0;
  for await (const chunk of chunksOf(source)) {
    const ends = count(chunk, "\n") || count(chunk, "\r");
    lines += ends;
    length = ends > 0 ? 0 : length + chunk.length;
    if (length > MAX_LINE_BYTES) return `Line ${lines + 1} is longer than ${formatSize(MAX_LINE_BYTES)}`;
    if (lines > MAX_EVENTS) return `It has more than ${formatCount(MAX_EVENTS)} lines`;
  }
}

async function* textOf(source: Source): AsyncIterable<string> {
  const decoder = new TextDecoder();
  for await (const chunk of chunksOf(source)) yield decoder.decode(chunk, { stream: true });
  // readline does not say whether the last line was ended. With this after it, a blank last line shows that it was.
  yield " ";
}

/** Calls back with each line, its number, and whether a line end follows it. */
export async function eachLine(source: Source, visit: (line: string, number: number, ended: boolean) => void) {
  const input = Readable.from(textOf(source));
  let line = "";
  let number = 0;
  try {
    for await (const next of createInterface({ input, crlfDelay: Infinity })) {
      if (number > 0) visit(line, number, true);
      line = next;
      number++;
    }
  } finally {
    input.destroy();
  }
  visit(line, number, false);
}

/** Gives a line's fields, not trimmed. */
export type Splitter = (line: string) => string[];

/** A quoted field and the spaces that line it up, which CSV itself does not allow. */
const PADDED = /(?<! ) *("[^"]*") */g;

/** A splitter for each delimiter, the comma first. Each takes one line, so that a stray quote cannot swallow rows. */
export async function loadSplitters(): Promise<Splitter[]> {
  const { dsvFormat } = await loadPackage("a log", "d3-dsv", import("d3-dsv"));
  return [",", ";", "\t", "|"].map((delimiter) => {
    const { parseRows } = dsvFormat(delimiter);
    return (line) => parseRows(line.includes(" ") ? line.replace(PADDED, "$1") : line)[0] ?? [];
  });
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
    throw new AlteredLogError(
      `${what} ${show(thousands)} is ambiguous in a column that also has ${show(decimals)}. ${FIX}`,
    );
  };
}

function parseFormatted(what: string, text: string): number {
  const [, whole, fraction = "", exponent] = /^(\d+)(?:[.,](\d+))?e\+?(\d+)$/i.exec(text) ?? [];
  if (whole !== undefined) {
    if (fraction.length < Number(exponent)) {
      throw new AlteredLogError(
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

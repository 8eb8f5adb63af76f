// Turns the rows of an RMM log into events.
import { show } from "../../util/check.ts";
import { MiB } from "../../util/size.ts";
import { counted } from "../../util/table.ts";
import { Action, type Recording, RecordingError, UNKNOWN_STREAM } from "../analysis/recording.ts";
import { RecordingBuilder } from "./builder.ts";
import { AlteredLogError, eachLine, exceededLineLimit, loadSplitters, wholeNumberColumn } from "./csv.ts";
import { LogLines, type Row } from "./log_lines.ts";
import { refuseAsLog } from "./related_files.ts";
import type { Source } from "./source.ts";

const NO_LOG = "It is not an RMM log, a snapshot or a profiler trace: it has no header with the columns Action, " +
  "Pointer and Size, and no row in RMM's format";
/** How far the search for a first row goes, so that a huge file of another kind is soon refused. */
const FIRST_ROW_WITHIN = { lines: 1_000_000, characters: 64 * MiB };
const DAY = 86400;
const POWERS_OF_TEN = Array.from({ length: 16 }, (_, exponent) => 10 ** exponent);

function parseAddress(what: string, text: string): number {
  const value = /^0x[\da-f]+$/i.test(text) ? Number(text) : /^[\da-f]{8,}$/i.test(text) ? parseInt(text, 16) : NaN;
  if (Number.isSafeInteger(value)) return value;
  if (/^(\(nil\)|nil|null(ptr)?|0)$/i.test(text)) return 0;
  if (/e\+/i.test(text)) throw new AlteredLogError(`${what} ${show(text)} was rounded, as by a spreadsheet`);
  throw new RecordingError(`${what} ${show(text)} is not a hexadecimal address under 2^53`);
}

class LogReader {
  readonly #builder = new RecordingBuilder("log");
  readonly #streams = new Map<string, number>();
  readonly #size = wholeNumberColumn("the size");
  readonly #lines: LogLines;
  #lastTime = 0;

  constructor(lines: LogLines) {
    this.#lines = lines;
  }

  read(line: string, number: number, ended: boolean): void {
    try {
      const row = this.#lines.rowOf(line, ended);
      if (row !== undefined) this.#add(row, number, ended);
    } catch (error) {
      if (!(error instanceof RecordingError)) throw error;
      // A logger that was killed leaves part of a line.
      if (ended || error instanceof AlteredLogError) throw new RecordingError(`Line ${number}: ${error.message}`);
      this.#builder.notes.push(`The last line (${number}) is cut off, and left out.`);
    }
  }

  #add(row: Row, position: number, ended: boolean): void {
    const { action } = row;
    const address = action === Action.outOfMemory ? NaN : parseAddress("the pointer", row.pointer);
    const bytes = this.#size(row.size);
    const stream = this.#stream(row.stream, row.thread, ended);
    this.#builder.add({ action, address, bytes, stream, site: 0, time: this.#time(row.time), position });
  }

  #stream(text: string, thread: string, ended: boolean): number {
    if (text === UNKNOWN_STREAM) return this.#builder.stream(text);
    let id = this.#streams.get(text);
    if (id !== undefined) return id;
    if (!ended && [...this.#streams.keys()].some((known) => known.startsWith(text))) {
      throw new RecordingError("the stream is only the start of an earlier one");
    }
    const handle = /^\d+$/.test(text) ? Number(text) : parseAddress("the stream", text);
    // 1 is the default stream's other name, and 2 is a different stream in each thread.
    if (handle === 2) return this.#builder.stream(`0x2 of thread ${thread}`);
    this.#streams.set(text, id = this.#builder.stream(`0x${(handle === 1 ? 0 : handle).toString(16)}`));
    return id;
  }

  /** Only a report's tooltips use the time, so one that a spreadsheet has mangled is dropped silently. */
  #time(text: string): number {
    const parts = /^(\d{1,9}):(\d\d):(\d\d)(?:[.,:](\d{1,15}))?$/.exec(text);
    if (parts === null) return NaN;
    const fraction = parts[4] === undefined ? 0 : Number(parts[4]) / POWERS_OF_TEN[parts[4].length];
    const time = 3600 * Number(parts[1]) + 60 * Number(parts[2]) + Number(parts[3]) + fraction;
    // The clock wraps at midnight.
    return this.#lastTime = time + DAY * Math.max(0, Math.round((this.#lastTime - time) / DAY));
  }

  finish(): Recording {
    this.#builder.notes.push(...this.#lines.notes());
    return this.#builder.finish();
  }
}

/**
 * Reads the CSV that RMM's `logging_resource_adaptor` writes, also among other output or as a spreadsheet saved it.
 * `head` is the start of its text.
 */
export async function readRmmLog(source: Source, head: string): Promise<Recording> {
  const exceeded = await exceededLineLimit(source);
  if (exceeded !== undefined) refuseAsLog(head, exceeded);
  const lines = new LogLines(await loadSplitters());
  const reader = new LogReader(lines);
  let characters = 0;
  await eachLine(source, (line, number, ended) => {
    characters += line.length;
    if (lines.layout === undefined && (number > FIRST_ROW_WITHIN.lines || characters > FIRST_ROW_WITHIN.characters)) {
      refuseAsLog(head, `${NO_LOG} in its first ${counted(number - 1, "line")}`);
    }
    reader.read(line, number, ended);
  });
  if (lines.layout === undefined) refuseAsLog(head, NO_LOG);
  return reader.finish();
}

// Tells a log's rows from its other lines. A log that went to standard output is among all else that was printed.
import { show } from "../../util/check.ts";
import { type RecordedEvent, RecordingError, UNKNOWN_STREAM } from "../analysis/recording.ts";
import { formatCount } from "../../util/table.ts";
import { AlteredLogError, type Splitter } from "./csv.ts";
import {
  ACTIONS,
  layoutFromHeader,
  layoutFromRow,
  type LogLayout,
  looksLikePointer,
  namesIn,
  REQUIRED,
  rmmLayout,
} from "./log_layout.ts";

/**
 * The start of a row as RMM writes it, which is distinct enough to be found after any prefix. A spreadsheet may have
 * saved the thread as a float, or grouped its digits.
 */
const RMM_ROW = /(?:(^\d[\d.eE+]*|^"[\d,]+"|(?<!\d)\d+),)?\d\d:\d\d:\d\d[.:]\d{6},(?:allocate|free|allocate failure),/;
/** RMM's header, after any prefix. After a comma it would be the end of a wider table's header. */
const RMM_HEADER = /(?<!,)(Thread,)?Time,Action,Pointer,Size,Stream\s*$/;
const RMM_ROW_ENDING_LINE = new RegExp(`${RMM_ROW.source}[\\w()]+,\\d+,\\w+$`, "m");
/** A time however a spreadsheet has saved it, or none. */
const ANY_TIME = /^$|^\d+([:.,/-]|$)/;
/** A row that is commented out, whose # would otherwise pass for a prefix. */
const COMMENTED_ROW = /^\s*#+\s*\d+[,;:]/;
/** What is left of a row that other output tore in two. */
const ROW_END = /(allocate|free),0x[\da-f]+,\d+,/;
/** How torchrun, Ray, mpirun and srun mark the output of each process. */
const PROCESS_TAG = /\[(?:rank|default) ?\d+\]|\bpid=\d+|^\[\d+,\d+\](?=<std)|^ *\d{1,4}(?=: )/;
/** Empty rows, and the hint and the padded titles that a spreadsheet puts above a table. */
const BLANK = /^[\s,;|"]*$/;
const SPREADSHEET_HEADING = /^sep=.$|[,;\t]{2}$/;

/** Whether a line ends in a row. That rules out JSON, whose strings cannot hold a line end. */
export function holdsLogRow(text: string): boolean {
  return RMM_ROW_ENDING_LINE.test(text);
}

/** A row's fields, trimmed. */
export interface Row extends Readonly<Record<"thread" | "time" | "pointer" | "size" | "stream", string>> {
  readonly action: RecordedEvent["action"];
}

function fieldAt(fields: readonly string[], index: number): string {
  return index < 0 ? "" : fields[index]?.trim() ?? "";
}

/** Undefined if the line is not meant as a row. One that is may still have bad values. */
function readRow(line: string, layout: LogLayout): Row | undefined {
  const fields = layout.split(line);
  const action = ACTIONS.get(fieldAt(fields, layout.action).toLowerCase());
  if (action === undefined) return undefined;
  const time = fieldAt(fields, layout.time);
  const pointer = fieldAt(fields, layout.pointer);
  // Other output may have "free" between its commas, but not beside a time or a pointer.
  if (!ANY_TIME.test(time) && !looksLikePointer(pointer) && !/^[\da-f]{12,}$/i.test(pointer)) return undefined;
  const tooFew = fields.length <= Math.max(layout.pointer, layout.size, layout.stream);
  if (tooFew || (fields.length > layout.width && fields.slice(layout.width).some((text) => text.trim() !== ""))) {
    throw new RecordingError(`it has ${fields.length} fields, but the log has ${layout.width} columns: ${show(line)}`);
  }
  const stream = layout.stream < 0 ? UNKNOWN_STREAM : fieldAt(fields, layout.stream);
  return { action, time, pointer, stream, size: fieldAt(fields, layout.size), thread: fieldAt(fields, layout.thread) };
}

/** The required columns that a header lacks, as RMM spells them. */
function missingColumns(header: LogLayout): string[] {
  return REQUIRED.filter((name) => header[name] < 0).map((name) => name[0].toUpperCase() + name.slice(1));
}

/** Throws if a row follows a header that lacks a column. Otherwise that header was some other table's. */
function checkNotRowUnder(header: LogLayout, line: string): void {
  const fields = namesIn(line, header.split);
  if (fields.length !== header.width || !fields.some((text) => ACTIONS.has(text) || looksLikePointer(text))) return;
  const missing = missingColumns(header).join(" or ");
  throw new AlteredLogError(`the header above this row has no ${missing} column. A log needs Action, Pointer and Size`);
}

export class LogLines {
  /** Undefined until a header or a row is found. */
  layout: LogLayout | undefined;
  readonly #splitters: readonly Splitter[];
  readonly #withThread: LogLayout;
  readonly #withoutThread: LogLayout;
  /** The previous line, if that was a header that lacks a required column. */
  #incomplete: LogLayout | undefined;
  readonly #unknownActions = new Map<string, number>();
  readonly #processes = new Set<string>();
  #otherLines = 0;
  #prefixedRows = 0;

  constructor(splitters: readonly Splitter[]) {
    this.#splitters = splitters;
    this.#withThread = rmmLayout(true, splitters[0]);
    this.#withoutThread = rmmLayout(false, splitters[0]);
  }

  /** The row in the next line, if it has one. Throws for a damaged row. */
  rowOf(line: string, ended: boolean): Row | undefined {
    if (BLANK.test(line)) return undefined;
    if (COMMENTED_ROW.test(line)) return void this.#otherLines++;
    if (this.#incomplete !== undefined) checkNotRowUnder(this.#incomplete, line);
    this.#incomplete = undefined;
    const row = this.#findRow(line);
    if (row === undefined) this.#passOver(line, ended);
    return row;
  }

  #findRow(line: string): Row | undefined {
    const { layout } = this;
    // In a table with other columns, what comes before the thread is one of those and no prefix.
    if (layout !== undefined && layout !== this.#withThread && layout !== this.#withoutThread) {
      return readRow(line, layout) ?? this.#findRmmRow(line);
    }
    const row = this.#findRmmRow(line);
    if (row !== undefined) return row;
    this.layout ??= layoutFromRow(line, this.#splitters);
    return this.layout && readRow(line, this.layout);
  }

  #findRmmRow(line: string): Row | undefined {
    const match = RMM_ROW.exec(line);
    if (match === null) return undefined;
    const layout = this.#rmmLayout(match);
    this.layout ??= layout;
    if (match.index > 0) this.#notePrefix(line.slice(0, match.index));
    return readRow(line.slice(match.index), layout);
  }

  #rmmLayout([, thread]: RegExpExecArray): LogLayout {
    return thread === undefined ? this.#withoutThread : this.#withThread;
  }

  #notePrefix(prefix: string): void {
    if (prefix.trim() === "") return;
    this.#prefixedRows++;
    const tag = PROCESS_TAG.exec(prefix)?.[0].trim();
    if (tag === undefined || this.#processes.add(tag).size === 1) return;
    const tags = [...this.#processes].map(show).join(" and ");
    throw new RecordingError(`the logs of two processes are mixed, marked ${tags}. Keep the lines of only one`);
  }

  #passOver(line: string, ended: boolean): void {
    if (this.#readHeader(line)) return;
    const { layout } = this;
    if (layout === undefined) {
      if (!SPREADSHEET_HEADING.test(line)) this.#otherLines++;
      return;
    }
    const fields = layout.split(line);
    const action = fieldAt(fields, layout.action).toLowerCase();
    const hasPointer = looksLikePointer(fieldAt(fields, layout.pointer));
    if (hasPointer && action !== "" && ended) return this.#noteUnknownAction(action);
    const rowStart = action === "" && layout.time > 0 && /^\d\d:\d\d:\d\d[.:]\d{6}/.test(fieldAt(fields, layout.time));
    if (hasPointer || rowStart || ROW_END.test(line) || (!ended && /^\W*\d/.test(line))) {
      throw new RecordingError(`it is only part of a row: ${show(line)}`);
    }
    this.#otherLines++;
  }

  /** Returns whether the line is a log's header. Logs that were joined have several. */
  #readHeader(line: string): boolean {
    const own = RMM_HEADER.exec(line);
    const header = own === null ? layoutFromHeader(line, this.#splitters) : this.#rmmLayout(own);
    if (header === undefined) return false;
    const complete = missingColumns(header).length === 0;
    if (complete) this.layout = header;
    else this.#incomplete = header;
    return complete;
  }

  #noteUnknownAction(action: string): void {
    const counts = this.#unknownActions;
    const key = counts.size < 5 || counts.has(action) ? action : "others";
    counts.set(key, (counts.get(key) ?? 0) + 1);
  }

  /** What was left out. */
  notes(): string[] {
    const unknown = [...this.#unknownActions].map(([name, count]) => `${show(name)} (${count})`);
    return [
      unknown.length > 0 && `Rows with unknown actions, left out: ${unknown.join(", ")}.`,
      this.#otherLines > 0 && `Lines that are not part of the log, left out: ${formatCount(this.#otherLines)}.`,
      this.#prefixedRows > 0 &&
      `Rows with other text before them, read without it: ${formatCount(this.#prefixedRows)}.`,
    ].filter((note) => note !== false);
  }
}

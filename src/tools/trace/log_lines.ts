// Tells a log's rows from its other lines. A log that went to standard output is among all else that was printed.
import { show } from "../../util/check.ts";
import { type RecordedEvent, RecordingError } from "../analysis/recording.ts";
import { counted, formatCount } from "../../util/table.ts";
import { MiB } from "../../util/size.ts";
import {
  ACTIONS,
  layoutFromHeader,
  layoutFromRow,
  type LogLayout,
  looksLikePointer,
  rmmLayout,
  type Splitters,
} from "./log_layout.ts";

/** About the file as a whole, and not about one line. */
export class NotALogError extends RecordingError {}

const NO_LOG = "It is not an RMM log, a snapshot or a profiler trace: it has no header with the columns Action, " +
  "Pointer and Size, and no row in RMM's format";
/** How far the search for a first row goes, so that a huge file of another kind is soon refused. */
const FIRST_ROW_WITHIN = { lines: 1_000_000, characters: 64 * MiB };

/**
 * The start of a row as RMM writes it, which is distinct enough to be found after any prefix. A data frame may have
 * saved the thread as a float.
 */
const RMM_ROW = /(?:(^\d+\.[\de+]+|(?<!\d)\d+),)?\d\d:\d\d:\d\d[.:]\d{6},(?:allocate|free|allocate failure),/;
/** The same for its header. After a comma, it would be part of a wider table's. */
const RMM_HEADER = /(?<!,)(Thread,)?Time,Action,Pointer,Size,Stream\s*$/;
const RMM_ROW_ENDING_LINE = new RegExp(`${RMM_ROW.source}[\\w()]+,\\d+,\\w+$`, "m");
/** A time however a spreadsheet has saved it, or none. */
const ANY_TIME = /^$|^\d+([:.,/-]|$)/;
/** It would pass for a row with a prefix. */
const COMMENTED_ROW = /^\s*#+\s*\d+[,;:]/;
/** What is left of a row that other output tore in two. */
const ROW_END = /(allocate|free),0x[\da-f]+,\d+,/;
/** How torchrun, Ray, mpirun and srun mark the output of each process. */
const PROCESS_TAG = /\[(?:rank|default) ?\d+\]|\bpid=\d+|^\[\d+,\d+\](?=<std)|^ *\d{1,4}(?=: )/;
/** Empty rows, and the hint and the padded titles that a spreadsheet puts above a table. */
const BLANK = /^[\s,;|"]*$/;
const SPREADSHEET_HEADING = /^sep=.$|[,;\t]{2}$/;

/** No JSON does, since none of its strings can end a line. */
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
  if (fields.length > layout.width && fields.slice(layout.width).some((text) => text.trim() !== "")) {
    throw new RecordingError(`it has ${fields.length} fields, but the log has ${layout.width} columns: ${show(line)}`);
  }
  const stream = layout.stream < 0 ? "0" : fieldAt(fields, layout.stream);
  return { action, time, pointer, stream, size: fieldAt(fields, layout.size), thread: fieldAt(fields, layout.thread) };
}

export class LogLines {
  readonly #splitters: Splitters;
  readonly #withThread: LogLayout;
  readonly #withoutThread: LogLayout;
  /** Undefined until a header or a row is found. */
  #layout: LogLayout | undefined;
  readonly #searched = { lines: 0, characters: 0 };
  readonly #unknownActions = new Map<string, number>();
  readonly #processes = new Set<string>();
  #otherLines = 0;
  #prefixedRows = 0;

  constructor(splitters: Splitters) {
    this.#splitters = splitters;
    this.#withThread = rmmLayout(true, splitters[","]);
    this.#withoutThread = rmmLayout(false, splitters[","]);
  }

  /** The row in the next line, if it has one. Throws for a line that was a row once. */
  rowOf(line: string, ended: boolean): Row | undefined {
    if (this.#layout === undefined) this.#checkSearch(line);
    if (COMMENTED_ROW.test(line)) return void this.#otherLines++;
    const row = this.#findRow(line);
    if (row === undefined) this.#passOver(line, ended);
    return row;
  }

  #findRow(line: string): Row | undefined {
    const layout = this.#layout;
    if (layout === undefined) {
      const row = this.#findRmmRow(line);
      if (row !== undefined) return row;
      this.#layout = layoutFromRow(line, this.#splitters);
      return this.#layout && readRow(line, this.#layout);
    }
    // In another table, what comes before the thread is a column and no prefix.
    return layout === this.#withThread || layout === this.#withoutThread
      ? this.#findRmmRow(line) ?? readRow(line, layout)
      : readRow(line, layout) ?? this.#findRmmRow(line);
  }

  #findRmmRow(line: string): Row | undefined {
    const match = RMM_ROW.exec(line);
    if (match === null) return undefined;
    const layout = this.#rmmLayout(match);
    this.#layout ??= layout;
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
    if (BLANK.test(line) || this.#readHeader(line)) return;
    const layout = this.#layout;
    if (layout === undefined) {
      if (line.startsWith("Event Type,Device ID")) {
        throw new NotALogError("It is in the format that RMM dropped in 2020");
      }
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

  /** Logs that were joined have several. */
  #readHeader(line: string): boolean {
    const own = RMM_HEADER.exec(line);
    const layout = own === null ? layoutFromHeader(line, this.#splitters) : this.#rmmLayout(own);
    this.#layout = layout ?? this.#layout;
    return layout !== undefined;
  }

  #noteUnknownAction(action: string): void {
    const counts = this.#unknownActions;
    const key = counts.size < 5 || counts.has(action) ? action : "others";
    counts.set(key, (counts.get(key) ?? 0) + 1);
  }

  #checkSearch(line: string): void {
    const searched = this.#searched;
    searched.characters += line.length;
    if (++searched.lines <= FIRST_ROW_WITHIN.lines && searched.characters <= FIRST_ROW_WITHIN.characters) return;
    throw new NotALogError(`${NO_LOG} in its first ${counted(searched.lines - 1, "line")}`);
  }

  /** Notes on what was left out. Throws if that was everything. */
  finish(): string[] {
    if (this.#layout === undefined) throw new NotALogError(NO_LOG);
    const unknown = [...this.#unknownActions].map(([name, count]) => `${show(name)} (${count})`);
    return [
      unknown.length > 0 && `Rows with unknown actions, left out: ${unknown.join(", ")}.`,
      this.#otherLines > 0 && `Lines that are not part of the log, left out: ${formatCount(this.#otherLines)}.`,
      this.#prefixedRows > 0 &&
      `Rows with other text before them, read without it: ${formatCount(this.#prefixedRows)}.`,
    ].filter((note) => note !== false);
  }
}

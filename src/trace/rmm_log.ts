import { show } from "../check.ts";
import { RecordingBuilder } from "./builder.ts";
import { eachLine, LostDigitsError, splitFields, wholeNumberColumn } from "./csv.ts";
import { Action, type RecordedEvent, type Recording, RecordingError } from "../insight/recording.ts";

const REQUIRED = ["action", "pointer", "size"] as const;
const OPTIONAL = ["stream", "thread", "time"] as const;
/** How far down the header may be, under titles and blank rows. */
const HEADER_WITHIN = 100;
const NO_HEADER = "It is not an RMM log: no header with the columns Action, Pointer and Size was found";
const DAY = 86400;

const ACTIONS = new Map<string, RecordedEvent["action"]>([
  ["allocate", Action.allocate],
  ["free", Action.free],
  ["deallocate", Action.free],
  ["allocate failure", Action.outOfMemory],
  ["allocate_failure", Action.outOfMemory],
]);

type Header = Record<typeof REQUIRED[number] | typeof OPTIONAL[number], number> & { delimiter: string; width: number };

function parseHeader(line: string): Header | undefined {
  for (const delimiter of [",", ";", "\t", "|", " "]) {
    const names = splitFields(line, delimiter).map((name) => name.trim().toLowerCase());
    if (!REQUIRED.every((name) => names.includes(name))) continue;
    const columns = Object.fromEntries([...REQUIRED, ...OPTIONAL].map((name) => [name, names.indexOf(name)]));
    return { ...columns, delimiter, width: names.length } as Header;
  }
}

function parseAddress(what: string, text: string): number {
  if (/^(\(nil\)|nil|null(ptr)?|0)$/i.test(text)) return 0;
  const value = /^0x[\da-f]+$/i.test(text) ? Number(text) : /^[\da-f]{8,}$/i.test(text) ? parseInt(text, 16) : NaN;
  if (Number.isSafeInteger(value)) return value;
  if (/e\+/i.test(text)) throw new LostDigitsError(`${what} ${show(text)} was rounded, as by a spreadsheet`);
  throw new RecordingError(`${what} ${show(text)} is not a hexadecimal address under 2^53`);
}

class LogReader {
  readonly #builder = new RecordingBuilder("log");
  readonly #streams = new Map<string, number>();
  readonly #unknown = new Map<string, number>();
  readonly #size = wholeNumberColumn("the size");
  #header: Header | undefined;
  #lastTime = 0;

  read(line: string, number: number, ended: boolean): void {
    if (this.#header === undefined) {
      if (line.startsWith("Event Type,")) throw new RecordingError("It is in the format that RMM dropped in 2020");
      if (number > HEADER_WITHIN) throw new RecordingError(NO_HEADER);
      this.#header = parseHeader(line);
      return;
    }
    try {
      this.#row(this.#header, line, number, ended);
    } catch (error) {
      if (!(error instanceof RecordingError)) throw error;
      // A logger that was killed leaves part of a line.
      if (ended || error instanceof LostDigitsError) throw new RecordingError(`Line ${number}: ${error.message}`);
      this.#builder.notes.push(`The last line (${number}) is cut off, and left out.`);
    }
  }

  #row(header: Header, line: string, position: number, ended: boolean): void {
    const fields = splitFields(line, header.delimiter), field = (index: number) => fields[index]?.trim() ?? "";
    const name = field(header.action).toLowerCase(), action = ACTIONS.get(name);
    if (action === undefined) {
      if (fields.every((text) => text.trim() === "") || line.trimStart().startsWith("#")) return;
      // Logs that were joined repeat their header.
      if (name === "action") return void (this.#header = parseHeader(line) ?? header);
      if (name === "" || !ended) throw new RecordingError(`it has no action: ${show(line)}`);
      const key = this.#unknown.size < 5 || this.#unknown.has(name) ? name : "others";
      return void this.#unknown.set(key, (this.#unknown.get(key) ?? 0) + 1);
    }
    if (fields.length > header.width && fields.slice(header.width).some((text) => text.trim() !== "")) {
      throw new RecordingError(`it has ${fields.length} fields, but the header has ${header.width}: ${show(line)}`);
    }
    const address = action === Action.outOfMemory ? NaN : parseAddress("the pointer", field(header.pointer));
    const bytes = this.#size(field(header.size));
    const stream = this.#stream(header.stream < 0 ? "0" : field(header.stream), field(header.thread), ended);
    this.#builder.add({ action, address, bytes, stream, site: 0, time: this.#time(field(header.time)), position });
  }

  #stream(text: string, thread: string, ended: boolean): number {
    let id = this.#streams.get(text);
    if (id !== undefined) return id;
    if (!ended && [...this.#streams.keys()].some((known) => known.startsWith(text))) {
      throw new RecordingError("cut off");
    }
    const handle = /^\d+$/.test(text) ? Number(text) : parseAddress("the stream", text);
    // 1 is the default stream's other name, and 2 is a different stream in each thread.
    if (handle === 2) return this.#builder.stream(`0x2 of thread ${thread}`);
    this.#streams.set(text, id = this.#builder.stream(`0x${(handle === 1 ? 0 : handle).toString(16)}`));
    return id;
  }

  /** Only a report's tooltips use the time, so one that a spreadsheet has mangled is dropped without fuss. */
  #time(text: string): number {
    const [, hours, minutes, seconds, fraction = "0"] = /^(\d+):(\d\d):(\d\d)(?:[.,:](\d+))?$/.exec(text) ?? [];
    const time = 3600 * Number(hours) + 60 * Number(minutes) + Number(`${seconds}.${fraction}`);
    // The clock wraps at midnight.
    return Number.isFinite(time)
      ? this.#lastTime = time + DAY * Math.max(0, Math.round((this.#lastTime - time) / DAY))
      : NaN;
  }

  finish(): Recording {
    if (this.#header === undefined) throw new RecordingError(NO_HEADER);
    const unknown = [...this.#unknown].map(([name, count]) => `${show(name)} (${count})`);
    if (unknown.length > 0) this.#builder.notes.push(`Rows with unknown actions, left out: ${unknown.join(", ")}.`);
    return this.#builder.finish();
  }
}

/** Reads the CSV that RMM's `logging_resource_adaptor` writes, also after a spreadsheet has saved it. */
export function readRmmLog(bytes: Uint8Array): Recording {
  const reader = new LogReader();
  eachLine(bytes, (line, number, ended) => reader.read(line, number, ended));
  return reader.finish();
}

// Parses JSON or a pickle, after a scan that bounds its nesting and size.
import { RecordingError } from "../analysis/recording.ts";
import { formatCount } from "../../util/table.ts";
import { loadPackage } from "./load_package.ts";

const MAX_DEPTH = 64;
/** What fits V8's default heap. A PyTorch event takes two. */
const MAX_CONTAINERS = { pickle: 8_000_000, json: 24_000_000 };

function checkShape(kind: keyof typeof MAX_CONTAINERS, depth: number, containers: number): void {
  if (depth > MAX_DEPTH) throw new RecordingError(`It nests more than ${MAX_DEPTH} deep`);
  if (containers <= MAX_CONTAINERS[kind]) return;
  throw new RecordingError(`It holds more than ${formatCount(MAX_CONTAINERS[kind])} lists and dictionaries`);
}

export function parseJson(text: string): unknown {
  for (let i = 0, depth = 0, containers = 0; i < text.length; i++) {
    const char = text[i];
    if (char === '"') { while (++i < text.length && text[i] !== '"') i += Number(text[i] === "\\"); }
    else if (char === "{" || char === "[") checkShape("json", ++depth, ++containers);
    else if (char === "}" || char === "]") depth--;
  }
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new RecordingError(`Its JSON is damaged or cut off: ${(error as Error).message}`);
  }
}

/**
 * The opcodes of plain data, by the size of their operand. A negative one is the size of a length, then that many
 * bytes.
 */
const OPERANDS = new Map(
  Object.entries({
    0: "(.})]lteaus\x85\x86\x87\x88\x89\x94N\x8f\x90\x91",
    1: "\x80Khq",
    2: "M",
    4: "Jjr",
    8: "G\x95",
    "-1": "\x8a\x8cC",
    "-4": "X\x8b",
  })
    .flatMap(([size, opcodes]) => [...opcodes].map((opcode) => [opcode.charCodeAt(0), Number(size)])),
);
const code = (opcodes: string) => new Set([...opcodes].map((opcode) => opcode.charCodeAt(0)));
const CLOSES_MARK = code("lteu\x90\x91");
const CONTAINER = code("})]lt\x85\x86\x87\x8f");
const NAMES_CODE = code("ciobR\x81\x92\x93");
const [MARK, STOP, LONG1, LONG4, BINFLOAT] = code("(.\x8a\x8bG");
const BINFLOAT_BYTES = 9;

/** Where an integer's opcode is, and where its digits begin and end. They are in two's complement, lowest first. */
interface Integer {
  readonly at: number;
  readonly digits: number;
  readonly end: number;
}

/** Returns the integers that the parser would refuse, round, or read as positive though they are negative. */
function scanPickle(bytes: Uint8Array): Integer[] {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const awkward: Integer[] = [];
  for (let at = 0, depth = 0, containers = 0; bytes[at] !== STOP;) {
    const opcode = bytes[at];
    const size = OPERANDS.get(opcode);
    if (at + Math.abs(size ?? 0) >= bytes.length) throw new RecordingError("The pickle is cut off");
    if (size === undefined) {
      const cause = NAMES_CODE.has(opcode)
        ? "refers to Python code, which is never run"
        : "is damaged, or holds more than plain data";
      throw new RecordingError(`The pickle ${cause} (opcode 0x${opcode.toString(16)} at byte ${at})`);
    }
    const length = size === -1 ? bytes[at + 1] : size === -4 ? view.getUint32(at + 1, true) : 0;
    const operand = at + 1 + Math.abs(size);
    const end = operand + length;
    if (opcode === LONG4 || (opcode === LONG1 && (length > 7 || bytes[end - 1] >= (length === 7 ? 0x20 : 0x80)))) {
      awkward.push({ at, digits: operand, end });
    }
    depth += opcode === MARK ? 1 : CLOSES_MARK.has(opcode) ? -1 : 0;
    checkShape("pickle", depth, containers += Number(CONTAINER.has(opcode)));
    at = end;
  }
  return awkward;
}

/**
 * Rewrites integers as floats, which is how JSON's arrive: exact up to 2^53, and beyond that an error only for a field
 * that is read. The lengths of the pickle's frames go stale, but the parser skips them.
 */
function withFloats(bytes: Uint8Array, integers: readonly Integer[]): Uint8Array {
  if (integers.length === 0) return bytes;
  const growth = integers.reduce((sum, { at, end }) => sum + BINFLOAT_BYTES - (end - at), 0);
  const result = new Uint8Array(bytes.length + growth);
  const view = new DataView(result.buffer);
  let from = 0;
  let to = 0;
  for (const { at, digits, end } of integers) {
    result.set(bytes.subarray(from, at), to);
    to += at - from;
    const sign = end > digits && bytes[end - 1] >= 0x80 ? -1 : 0;
    result[to] = BINFLOAT;
    view.setFloat64(to + 1, bytes.subarray(digits, end).reduceRight((value, digit) => 256 * value + digit, sign));
    to += BINFLOAT_BYTES;
    from = end;
  }
  result.set(bytes.subarray(from), to);
  return result;
}

/** Dictionaries come as `Map`s. Only opcodes that build plain data reach the parser. */
export async function parsePickle(bytes: Uint8Array): Promise<unknown> {
  const readable = withFloats(bytes, scanPickle(bytes));
  const { Parser } = await loadPackage("a pickle", "pickleparser", import("pickleparser"));
  try {
    return new Parser({ unpicklingTypeOfDictionary: "Map" }).parse(readable);
  } catch (error) {
    throw new RecordingError(`The pickle is damaged: ${(error as Error).message}`);
  }
}

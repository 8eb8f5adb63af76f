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

export function parseJson(bytes: Uint8Array): unknown {
  let depth = 0;
  let containers = 0;
  let inString = false;
  for (let at = 0; at < bytes.length; at++) {
    const char = String.fromCharCode(bytes[at]);
    if (char === '"') inString = !inString;
    else if (char === "\\") at++;
    else if (inString) continue;
    else if (char === "{" || char === "[") checkShape("json", ++depth, ++containers);
    else if (char === "}" || char === "]") depth--;
  }
  try {
    return JSON.parse(new TextDecoder().decode(bytes));
  } catch (error) {
    throw new RecordingError(`Its JSON is damaged or cut off: ${(error as Error).message}`);
  }
}

const code = (opcodes: string) => new Set([...opcodes].map((opcode) => opcode.charCodeAt(0)));

/** The opcodes of plain data, by their operand's size. A negative size is that of a length, which the data follows. */
const OPERANDS = new Map(
  Object.entries({
    0: "(.})]lteaus\x85\x86\x87\x88\x89\x94N\x8f\x90\x91",
    1: "\x80Khq",
    2: "M",
    4: "Jjr",
    8: "G\x95",
    "-1": "\x8a\x8cC",
    "-4": "X\x8b",
  }).flatMap(([size, opcodes]) => [...code(opcodes)].map((opcode) => [opcode, Number(size)])),
);
const CLOSES_MARK = code("lteu\x90\x91");
const CONTAINER = code("})]lt\x85\x86\x87\x8f");
const NAMES_CODE = code("ciobR\x81\x92\x93");
const [MARK, STOP, LONG1, LONG4, BINFLOAT] = code("(.\x8a\x8bG");

/**
 * Checks a pickle, and copies it for the parser. Integers that the parser would refuse, round or give the wrong sign
 * become floats, as in JSON. That leaves the lengths of the frames stale, but the parser skips those.
 */
function preparePickle(bytes: Uint8Array): Uint8Array {
  const input = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  // A float's 9 bytes replace at least 3. Pages that are never written take no memory.
  const copy = new Uint8Array(3 * bytes.length);
  const output = new DataView(copy.buffer);
  let written = 0;
  let depth = 0;
  let containers = 0;
  for (let at = 0;;) {
    const opcode = bytes[at];
    const size = OPERANDS.get(opcode);
    if (at + Math.abs(size ?? 0) >= bytes.length) throw new RecordingError("The pickle is cut off");
    if (size === undefined) {
      const cause = NAMES_CODE.has(opcode)
        ? "refers to Python code, which is never run"
        : "is damaged, or holds more than plain data";
      throw new RecordingError(`The pickle ${cause} (opcode 0x${opcode.toString(16)} at byte ${at})`);
    }
    const length = size === -1 ? bytes[at + 1] : size === -4 ? input.getUint32(at + 1, true) : 0;
    const end = Math.min(bytes.length, at + 1 + Math.abs(size) + length);
    depth += opcode === MARK ? 1 : CLOSES_MARK.has(opcode) ? -1 : 0;
    checkShape("pickle", depth, containers += Number(CONTAINER.has(opcode)));
    if (opcode === LONG4 || (opcode === LONG1 && (length > 7 || bytes[end - 1] >= (length === 7 ? 0x20 : 0x80)))) {
      // The digits are in two's complement, lowest first.
      const digits = bytes.subarray(at + 1 + Math.abs(size), end);
      const sign = digits.at(-1)! >= 0x80 ? -1 : 0;
      copy[written] = BINFLOAT;
      output.setFloat64(written + 1, digits.reduceRight((value, digit) => 256 * value + digit, sign));
      written += 9;
      at = end;
    } else while (at < end) copy[written++] = bytes[at++];
    if (opcode === STOP) return copy.subarray(0, written);
  }
}

/** Dictionaries come as `Map`s. Only opcodes that build plain data reach the parser. */
export async function parsePickle(bytes: Uint8Array): Promise<unknown> {
  const readable = preparePickle(bytes);
  const { Parser } = await loadPackage("a pickle", "pickleparser", import("pickleparser"));
  try {
    return new Parser({ unpicklingTypeOfDictionary: "Map" }).parse(readable);
  } catch (error) {
    throw new RecordingError(`The pickle is damaged: ${(error as Error).message}`);
  }
}

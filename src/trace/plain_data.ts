// Parses a snapshot's container, after a scan that bounds its nesting and size.
import { RecordingError } from "../insight/recording.ts";
import { formatCount } from "../insight/table.ts";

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
    "-4": "X",
  })
    .flatMap(([size, opcodes]) => [...opcodes].map((opcode) => [opcode.charCodeAt(0), Number(size)])),
);
const code = (opcodes: string) => new Set([...opcodes].map((opcode) => opcode.charCodeAt(0)));
const CLOSES_MARK = code("lteu\x90\x91"),
  CONTAINER = code("})]lt\x85\x86\x87\x8f"),
  NAMES_CODE = code("ciobR\x81\x92\x93");
const [MARK, STOP, LONG1] = code("(.\x8a");

function scanPickle(bytes: Uint8Array): void {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  for (let at = 0, depth = 0, containers = 0; bytes[at] !== STOP;) {
    const opcode = bytes[at], size = OPERANDS.get(opcode);
    if (at + Math.abs(size ?? 0) >= bytes.length) throw new RecordingError("The pickle is cut off");
    if (size === undefined) {
      const cause = NAMES_CODE.has(opcode)
        ? "refers to Python code, which is never run"
        : "is damaged, or holds more than plain data";
      throw new RecordingError(`The pickle ${cause} (opcode 0x${opcode.toString(16)} at byte ${at})`);
    }
    const length = size === -1 ? bytes[at + 1] : size === -4 ? view.getUint32(at + 1, true) : 0;
    // The parser would round these, or read a negative one as positive.
    if (opcode === LONG1 && (length > 7 || bytes[at + 1 + length] >= (length === 7 ? 0x20 : 0x80))) {
      throw new RecordingError(`The pickle has a number outside -2^31 to 2^53 at byte ${at}`);
    }
    depth += opcode === MARK ? 1 : CLOSES_MARK.has(opcode) ? -1 : 0;
    checkShape("pickle", depth, containers += Number(CONTAINER.has(opcode)));
    at += 1 + Math.abs(size) + length;
  }
}

/** Dictionaries come as `Map`s. Only opcodes that build plain data reach the parser. */
export async function parsePickle(bytes: Uint8Array): Promise<unknown> {
  scanPickle(bytes);
  const { Parser } = await import("pickleparser").catch((error: Error) => {
    throw new RecordingError(
      `Reading a pickle needs the npm package pickleparser, which did not load: ${error.message}`,
    );
  });
  try {
    return new Parser({ unpicklingTypeOfDictionary: "Map" }).parse(bytes);
  } catch (error) {
    throw new RecordingError(`The pickle is damaged: ${(error as Error).message}`);
  }
}

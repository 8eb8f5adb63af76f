// The classic failure: 8 GiB reserved, 2 GiB in use, and no room for 1 GiB.
import { DEVICE_BACKENDS } from "../../backends/open.ts";
import type { Device } from "../../device/api.ts";
import type { Snapshot } from "../../insight/snapshot.ts";
import type { DeviceBuffer } from "../../pool/api.ts";
import { OutOfMemoryError } from "../../pool/out_of_memory.ts";
import { MemoryPool } from "../../pool/pool.ts";
import { formatSize, GiB, MiB } from "../../size.ts";
import { Failure } from "../flags.ts";

const TOTAL = 8 * GiB, PIECE = 64 * MiB, WANTED = GiB;
const MARKS: Record<string, string> = { survivor: "#", wanted: "@" };
const CELLS_PER_LINE = 64;

export interface Outcome {
  backend: string;
  served: boolean;
  survivorsIntact: boolean;
  pageMoves: number | undefined;
  outOfMemory: Pick<OutOfMemoryError, "reason" | "requestedBytes" | "message"> | undefined;
  before: string;
  after: string;
}

/** One character for each 64 MiB, by address. Addresses that a run of pages has lost show as spaces. */
function drawMap({ segments }: Snapshot): string {
  let cells = "", end = segments[0].address;
  for (const { address, total_size, is_expandable, blocks } of segments) {
    if (is_expandable) cells += " ".repeat(Math.min(CELLS_PER_LINE, (address - end) / PIECE));
    for (const { size, user_metadata = "" } of blocks) cells += (MARKS[user_metadata] ?? ".").repeat(size / PIECE);
    end = address + total_size;
  }
  return cells;
}

function stage(device: Device, backend: typeof DEVICE_BACKENDS[number]): Outcome {
  // Whatever GPUPOOL_CONF says: guards or a first segment would stage another scene.
  using pool = new MemoryPool(device, { backend, limit: TOTAL, initialSize: 0, debug: false });
  const allocateAll = (size: number): DeviceBuffer[] => Array.from({ length: TOTAL / size }, () => pool.allocate(size));
  for (const buffer of allocateAll(WANTED)) buffer.free();
  const pieces = allocateAll(PIECE).sort((a, b) => a.address - b.address);
  const survivors = pieces.filter((_, i) => i % 4 === 0), addresses = survivors.map(({ address }) => address);
  for (const buffer of pieces) if (!survivors.includes(buffer)) buffer.free();
  survivors.forEach((buffer, i) => {
    buffer.label = "survivor";
    buffer.fill(i);
  });

  const before = drawMap(pool.snapshot());
  let outOfMemory: Outcome["outOfMemory"];
  try {
    const wanted = pool.allocate(WANTED);
    wanted.label = "wanted";
    wanted.fill(255);
  } catch (failure) {
    if (!(failure instanceof OutOfMemoryError)) throw failure;
    outOfMemory = { reason: failure.reason, requestedBytes: failure.requestedBytes, message: failure.message };
  }
  const holds = (buffer: DeviceBuffer, i: number) =>
    [0, PIECE / 2, PIECE - 1].every((offset) => buffer.read(new Uint8Array(1), { offset })[0] === i);
  const survivorsIntact = survivors.every((buffer, i) => buffer.address === addresses[i] && holds(buffer, i));
  return {
    backend,
    served: !outOfMemory,
    survivorsIntact,
    pageMoves: pool.stats().pageMoves,
    outOfMemory,
    before,
    after: drawMap(pool.snapshot()),
  };
}

export function stageFragmentation(device: Device): Outcome[] {
  const { free } = device.memoryInfo();
  if (free > TOTAL + 4 * PIECE) return DEVICE_BACKENDS.map((backend) => stage(device, backend));
  throw new Failure(
    `--fragmentation needs over 8 GiB free, and the GPU has ${formatSize(free)}; try --device simulated`,
  );
}

export function describeOutcomes(outcomes: Outcome[]): string {
  const map = (name: string, cells: string) =>
    cells.match(new RegExp(`.{1,${CELLS_PER_LINE}}`, "g"))!.map((line, i) =>
      `  ${(i === 0 ? name : "").padEnd(7)}|${line}|`
    );
  return [
    "Under a limit of 8 GiB, eight 1 GiB tensors come and go. Then 64 MiB tensors fill the pool, and three of every",
    "four are freed. That leaves 8 GiB reserved and 2 GiB in use. Is there room for 1 GiB?",
    "Each cell is 64 MiB:  # live   . free   @ the new tensor   (blank) its pages have moved",
    ...outcomes.flatMap(({ backend, served, survivorsIntact, pageMoves, outOfMemory, before, after }) => [
      `\n${backend}: ${served ? `SERVED, by moving ${pageMoves ?? 0} free pages` : "OUT OF MEMORY"}`,
      ...map("before", before),
      ...outOfMemory === undefined ? map("after", after) : [outOfMemory.message.replace(/^/gm, "  ")],
      `  The live tensors ${survivorsIntact ? "kept their addresses and bytes" : "WERE DAMAGED"}.`,
    ]),
  ].join("\n");
}

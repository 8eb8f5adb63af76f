// The classic failure: 8 GiB reserved, 2 GiB in use, and no room for 1 GiB.
import { DEVICE_BACKENDS } from "../../../resources/backends.ts";
import type { Snapshot, SnapshotSegment } from "../../../observe/snapshot_format.ts";
import type { Device } from "../../../pool/api.ts";
import type { DeviceBuffer } from "../../../storage/api.ts";
import { OutOfMemoryError } from "../../../allocator/out_of_memory.ts";
import { MemoryPool } from "../../../pool/pool.ts";
import { formatSize, GiB, MiB } from "../../../util/size.ts";
import { Failure } from "../flags.ts";

const TOTAL = 8 * GiB;
const PIECE = 64 * MiB;
const WANTED = GiB;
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

/** One character for each 64 MiB, by address. Aliased pages show as spaces at their own addresses. */
function drawMap({ segments }: Snapshot): string {
  // An aliased allocation is drawn last, even if its addresses are below the pool's virtual range.
  const isAliased = ({ blocks }: SnapshotSegment) => blocks.length === 1 && blocks[0].user_metadata === "wanted";
  const home = segments.filter((segment) => !isAliased(segment));
  const cellsOf = ({ blocks }: SnapshotSegment) =>
    blocks.map(({ size, user_metadata = "" }) => (MARKS[user_metadata] ?? ".").repeat(size / PIECE)).join("");
  let cells = "";
  for (const segment of home) cells = cells.padEnd((segment.address - home[0].address) / PIECE) + cellsOf(segment);
  return cells.padEnd(TOTAL / PIECE) + segments.filter(isAliased).map(cellsOf).join("");
}

function stage(device: Device, backend: typeof DEVICE_BACKENDS[number]): Outcome {
  // `debug` is off whatever GPUPOOL_CONF says, since guards would change the layout.
  using pool = new MemoryPool(device, { backend, limit: TOTAL, initialSize: TOTAL, debug: false });
  const pieces: DeviceBuffer[] = Array.from({ length: TOTAL / PIECE }, () => pool.allocate(PIECE));
  const survivors = pieces.filter((_, i) => i % 4 === 0);
  const addresses = survivors.map(({ address }) => address);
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
    "A pool reserves all of its 8 GiB limit at the start. Tensors of 64 MiB fill it, and three of every four are freed.",
    "That leaves 8 GiB reserved and 2 GiB in use. Is there room for 1 GiB?",
    "Each cell is 64 MiB:  # live   . free   @ the new tensor   (blank) its pages are lent to it",
    ...outcomes.flatMap(({ backend, served, survivorsIntact, pageMoves, outOfMemory, before, after }) => [
      `\n${backend}: ${served ? `SERVED, by lending ${pageMoves ?? 0} free pages` : "OUT OF MEMORY"}`,
      ...map("before", before),
      ...outOfMemory === undefined ? map("after", after) : [outOfMemory.message.replace(/^/gm, "  ")],
      `  The live tensors ${survivorsIntact ? "kept their addresses and bytes" : "WERE DAMAGED"}.`,
    ]),
  ].join("\n");
}

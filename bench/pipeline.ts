// Uploads, kernels and downloads on three streams: ordered by gpupool, beside the same with events of its own.
import { loadScale } from "../examples/scale.ts";
import { type DeviceBuffer, MemoryPool, PinnedPool, type Stream } from "../mod.ts";
import { formatSize, MiB } from "../src/util/size.ts";
import { formatTable } from "../src/util/table.ts";
import { median } from "../src/util/timing.ts";
import { device, noGpu } from "./device.ts";

const CHUNKS = 64;
const ROUNDS = 15;

type Order = "events" | "automatic" | "one stream";

interface Shape {
  readonly chunkBytes: number;
  /** Launches for each chunk: about as much work as its copy. */
  readonly launches: number;
  /** How many chunks' uploads are queued before the first kernel. */
  readonly ahead: number;
  /** Whether the chunks are subarrays of one buffer. */
  readonly parts: boolean;
}

if (noGpu) Deno.exit();
const scale = loadScale(device);

function chunksOf(pool: MemoryPool | PinnedPool, { chunkBytes, parts }: Shape, stream: Stream): DeviceBuffer[] {
  const whole = parts ? pool.allocate(CHUNKS * chunkBytes, stream) : undefined;
  return Array.from(
    { length: CHUNKS },
    (_, i) => whole?.subarray(i * chunkBytes, (i + 1) * chunkBytes) ?? pool.allocate(chunkBytes, stream),
  );
}

/** Returns a function that runs every chunk through, and gives the milliseconds that took. */
function pipeline(shape: Shape, order: Order, cleanUp: DisposableStack): () => number {
  const upload = cleanUp.use(device.createStream());
  const [compute, download] = [0, 1].map(() => order === "one stream" ? upload : cleanUp.use(device.createStream()));
  const onGpu = chunksOf(cleanUp.use(new MemoryPool(device)), shape, upload);
  const onHost = chunksOf(cleanUp.use(new PinnedPool(device)), shape, upload);
  const events = order === "events";
  return () => {
    const start = performance.now();
    const uploaded = [];
    for (let i = 0; i < CHUNKS; i++) {
      for (let next = uploaded.length; next <= i + shape.ahead && next < CHUNKS; next++) {
        onGpu[next].copyFrom(onHost[next], { stream: upload });
        uploaded.push(events ? upload.record() : undefined);
      }
      if (events) compute.wait(uploaded[i]!);
      for (let n = 0; n < shape.launches; n++) scale(onGpu[i], 1, compute);
      if (events) download.wait(compute.record());
      onHost[i].copyFrom(onGpu[i], { stream: download });
    }
    download.synchronize();
    return performance.now() - start;
  };
}

const ORDERS: readonly Order[] = ["one stream", "events", "automatic"];
const rows = [["Chunk", "Buffers", "Ahead", "One stream, ms", "Events, ms", "Automatic, ms", "Over events"]];
for (const [chunkBytes, launches] of [[MiB, 2], [16 * MiB, 16]]) {
  for (const [ahead, parts] of [[0, false], [8, false], [0, true], [8, true], [CHUNKS, true]] as const) {
    using cleanUp = new DisposableStack();
    const runs = ORDERS.map((order) => pipeline({ chunkBytes, launches, ahead, parts }, order, cleanUp));
    const times = Array.from({ length: ROUNDS }, () => runs.map((run) => run()));
    const [serial, events, automatic] = runs.map((_, i) => median(times.map((round) => round[i])));
    const figures = [serial, events, automatic, automatic / events].map((figure) => figure.toFixed(3));
    rows.push([formatSize(chunkBytes), parts ? "parts of one" : "separate", `${ahead}`, ...figures]);
  }
}
console.log(`${device.name}\n${formatTable(rows)}`);

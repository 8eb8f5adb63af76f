// One graph for each batch size, with temporaries of their own and with shared ones.
import { type Device, type GraphMemory, MemoryPool } from "../../mod.ts";
import { formatTable } from "../../src/util/table.ts";
import { formatSize, MiB } from "../../src/util/size.ts";

const BATCHES = [1, 2, 4, ...Array.from({ length: 16 }, (_, i) => 8 * (i + 1))];
/** The widths of a layer's activations for each sample. Two are live at a time. */
const WIDTHS = [2, 6, 2, 2, 6, 2].map((width) => width * MiB);

function heldBytes(device: Device, batches: readonly number[], shared: boolean): number {
  using pool = new MemoryPool(device);
  using stream = device.createStream();
  const memory: GraphMemory | undefined = shared ? pool.graphMemory() : undefined;
  for (const batch of batches) {
    stream.capture(() => {
      let input = pool.allocate(0, stream);
      for (const width of WIDTHS) {
        const output = pool.allocate(batch * width, stream);
        output.fill(0, { byteLength: 256 });
        input.free();
        input = output;
      }
      input.free();
    }, { memory }).launch();
  }
  return pool.stats().graphBytes;
}

export function graphTable(device: Device): string {
  const orders = {
    "The largest alone": BATCHES.slice(-1),
    "Smallest first": BATCHES,
    "Largest first": BATCHES.toReversed(),
  };
  const rows = Object.entries(orders).map(([name, batches]) => [
    name,
    ...[false, true].map((shared) => formatSize(heldBytes(device, batches, shared))),
  ]);
  return formatTable([[`${BATCHES.length} graphs hold`, "Each its own", "One graphMemory()"], ...rows]);
}

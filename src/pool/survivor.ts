// A buffer that outlives its capture may lie over one of that graph's earlier temporaries, which each run writes to.
// That is harmless for an output. Once anything else writes to the buffer, its bytes are saved before each run, and put
// back at the point in the graph where it was allocated.
import { Access } from "../device/arguments.ts";
import type { CapturePoint } from "../device/driver.ts";
import type { GpuGraph } from "../device/graph.ts";
import type { GpuStream } from "../device/stream.ts";
import type { Storage } from "../storage/storage.ts";

export function preserveAcrossRuns(
  survivor: Storage,
  graph: GpuGraph,
  birth: CapturePoint,
  allocate: (stream: GpuStream) => Storage,
): void {
  const { address, bytes } = survivor;
  let saved: Storage | undefined;
  let restores = false;
  graph.listen({
    preparing(target): void {
      const stream = target as GpuStream;
      survivor.checkOwner();
      if (saved === undefined) {
        saved = allocate(stream);
        saved.holdFor(graph).add(saved.uses, saved.useOf(false));
        saved.dropHandle();
      }
      const copy = saved;
      // If this fails half-way, a second copy of the same bytes does no harm.
      if (!restores) graph.insertCopy(birth, address, copy.address, bytes);
      restores = true;
      stream.noteUses(() => {
        survivor.use(stream, Access.read, 0, bytes);
        copy.use(stream, Access.overwrite, 0, bytes);
      });
      stream.context.call((driver) => driver.copy(copy.address, address, bytes, stream.handle));
    },
  });
}

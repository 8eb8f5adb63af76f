import { MemoryPool, openDevice } from "@gpupool/cuda";
import { createReport } from "@gpupool/cuda/report";

using device = openDevice();
using pool = new MemoryPool(device, {
  history: { stacks: true },
  onOutOfMemory: (_error, pool) => Deno.writeTextFileSync("oom.json", JSON.stringify(pool.snapshot())),
});

using weights = pool.allocate(2 ** 24);
weights.label = "weights";
Deno.writeTextFileSync("memory.html", await createReport(pool.snapshot()));

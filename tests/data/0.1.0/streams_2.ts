import { MemoryPool, openDevice, PinnedPool } from "@gpupool/cuda";

using device = openDevice();
using pool = new MemoryPool(device);
using pinned = new PinnedPool(device, { limit: "1GiB" });

using host = pinned.allocate(16);
using onGpu = pool.allocate(16);
host.view(Float32Array).set([1, 2, 3, 4]);
onGpu.copyFrom(host); // returns at once: leave the view alone until it has run
await onGpu.stream.done();
console.log(onGpu.read(new Float32Array(4)));

import { MemoryPool, openDevice } from "@gpupool/cuda";

using device = openDevice(); // GPU 0; run with --allow-ffi
using pool = new MemoryPool(device, { limit: "8GiB" });
using x = pool.allocate(4096);
x.write(new Float32Array(1024).fill(1));
// Hand x.pointer to cuBLAS, or x itself to a kernel of your own.
console.log(x.read(new Float32Array(1024)), pool.summary());

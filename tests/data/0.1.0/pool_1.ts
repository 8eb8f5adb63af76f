import { MemoryPool, openDevice } from "@gpupool/cuda";

using device = openDevice();
using pool = new MemoryPool(device);

function firstBytes() {
  using scope = pool.scope();
  const temporary = scope.allocate(1024);
  const result = scope.allocate(4);
  temporary.fill(7);
  result.copyFrom(temporary, { byteLength: 4 });
  return scope.keep(result);
}

using result = firstBytes();
console.log(result.read(), pool.stats().liveBuffers); // [7, 7, 7, 7] 1

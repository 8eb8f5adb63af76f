import { MemoryPool, openDevice } from "@gpupool/cuda";

using device = openDevice();
using pool = new MemoryPool(device);
using stream = device.createStream();
using input = pool.allocate(4, stream);
using output = pool.allocate(4, stream);

using graph = stream.capture(() => {
  using temporary = pool.allocate(4, stream);
  temporary.copyFrom(input);
  output.copyFrom(temporary);
});

for (const value of [1, 2, 3]) {
  input.fill(value);
  graph.launch();
  console.log(output.read()[0]); // 1, 2, 3
}

import { MemoryPool, openDevice } from "@gpupool/cuda";

using device = openDevice();
using pool = new MemoryPool(device);
using producer = device.createStream();
using consumer = device.createStream();

const source = pool.allocate(1024, producer);
using copy = pool.allocate(1024, consumer);
source.fill(1);
consumer.wait(producer.record());
copy.copyFrom(source);
source.free(); // not reused until the copy has run
console.log((await copy.readAsync())[0]); // 1

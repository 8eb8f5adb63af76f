import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { seededRandom } from "../../src/util/random.ts";
import { MiB } from "../../src/util/size.ts";

/** A pool that has grown, shrunk, used two streams and run out of memory, and still has live buffers. */
export function busyPool(device, options) {
  const pool = new MemoryPool(device, { limit: "192MiB", ...options });
  const random = seededRandom(2);
  const live = [];
  const streams = [device.defaultStream, device.createStream()];
  for (let i = 0; i < 120; i++) {
    const buffer = pool.allocate(1 + random(random(3) ? 100_000 : 24 * MiB), streams[random(2)]);
    buffer.label = `kind ${i % 3}`;
    if (random(5) === 0) buffer.recordStream(streams[random(2)]);
    if (live.push(buffer) > 8) live.splice(random(8), 1)[0].free();
    if (i === 60) assert.throws(() => pool.allocate(192 * MiB), { name: "OutOfMemoryError" });
  }
  device.synchronize();
  return pool;
}

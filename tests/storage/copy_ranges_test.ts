import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { seededRandom } from "../../src/util/random.ts";
import { assertFilled, contractOnce, driverCalls, KiB, MiB, simulated } from "../support/contract.ts";

contractOnce("Ranges of any length and alignment are copied, on the GPU and to and from pinned memory", (env) => {
  const random = seededRandom(1);
  const data = new Uint8Array(MiB).map(() => random(256));
  const [onGpu, pinned] = [env.newPool(), env.newPinnedPool()];
  for (const [to, from] of [[onGpu, onGpu], [onGpu, pinned], [pinned, onGpu], [pinned, pinned]]) {
    const [target, source] = [to.allocate(MiB), from.allocate(MiB, env.device.createStream())];
    const expected = new Uint8Array(MiB).fill(7);
    const ranges = [];
    for (let offset = 0; offset < 800 * KiB;) {
      const step = random(2) ? 16 : 1;
      const byteLength = step * random((random(20) ? 4 * KiB : 150 * KiB) / step);
      const sourceOffset = step * random(512 * KiB / step);
      offset += -offset & step - 1;
      ranges.splice(random(ranges.length + 1), 0, { offset, sourceOffset, byteLength });
      expected.set(data.subarray(sourceOffset, sourceOffset + byteLength), offset);
      offset += byteLength + random(2);
    }
    source.write(data);
    target.fill(7);
    target.copyRanges(source, ranges);
    source.fill(0);
    assert.deepEqual(target.read(), expected);
  }
});

contractOnce("It is one call, and works within a buffer and in a graph", ({ device, newPool }) => {
  const stream = device.createStream();
  const x = newPool().allocate(2000, stream);
  const ranges = Array.from({ length: 1000 }, (_, i) => ({ offset: 2 * i, sourceOffset: 2 * i + 1, byteLength: 1 }));
  const graph = stream.capture(() => x.copyRanges(x, ranges));
  for (const copy of [() => x.copyRanges(x, ranges.values()), () => graph.launch(), () => graph.launch()]) {
    x.write(new Uint16Array(1000).fill(0x0500));
    assert.ok(driverCalls(device, copy).length < 10);
    assertFilled(x, 5);
  }
});

contractOnce("All the ranges are checked before any is copied", ({ newPool }) => {
  const pool = newPool();
  const [x, y] = [pool.allocate(16), pool.allocate(16)];
  const good = { offset: 0, sourceOffset: 8, byteLength: 4 };
  x.write(new Uint8Array(16).fill(1).fill(2, 8));
  y.fill(2);
  const cases = [
    [y, { offset: 14, byteLength: 4 }, /Range 1 of copyRanges\(\): Cannot copy 4 bytes at offset 14/],
    [y, { offset: 8, sourceOffset: -1, byteLength: 4 }, /Range 1.*sourceOffset.*not -1/],
    [y, { offset: 8, sourceOffset: 0 }, /Range 1.*no byteLength/],
    [y, { offset: 8, srcOffset: 0, byteLength: 4 }, /Unknown option "srcOffset" for range 1/],
    [y, null, /range 1.*not null/],
    [y, { offset: 3, byteLength: 4 }, /offset 3 of the target is written twice/],
    [y, { offset: 0, byteLength: 4 }, /offset 0 of the target is written twice/],
    [x, { offset: 12, sourceOffset: 2, byteLength: 2 }, /offset 2 of the target is both read and written/],
  ];
  for (const [source, bad, message] of cases) assert.throws(() => x.copyRanges(source, [good, bad]), message);
  const longOverNext = [good, { offset: 4, byteLength: 8 }, { offset: 8, byteLength: 4 }];
  assert.throws(() => x.copyRanges(y, longOverNext), /offset 8 of the target is written twice/);
  const betweenBlocks = [good, { offset: 7, byteLength: 4 }, { offset: 8, byteLength: 4 }];
  assert.throws(() => x.copyRanges(y, betweenBlocks), /offset 8 of the target is written twice/);
  assert.throws(() => x.copyRanges(y, good), /takes a list/);
  x.copyRanges(y, []);
  assertFilled(x, 1, { byteLength: 8 });
});

Deno.test("Ranges are copied between GPUs [simulated]", () => {
  using first = simulated();
  using second = simulated({}, first.context.driver);
  const [x, y] = [first, second].map((device) => new MemoryPool(device).allocate(4));
  y.write(Uint8Array.of(1, 2, 3, 4));
  x.copyRanges(y, [{ offset: 2, byteLength: 2 }, { sourceOffset: 2, byteLength: 2 }]);
  assert.deepEqual([...x.read()], [3, 4, 1, 2]);
});

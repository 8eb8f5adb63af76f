// Random programs on the simulated driver, which runs their work as late and as shuffled as CUDA allows.
import assert from "node:assert/strict";
import fc from "fast-check";
import { MemoryPool, OutOfMemoryError } from "../../mod.ts";
import { assertNoLeaks, DEVICE_BACKENDS, KiB, MiB, simulated } from "../support/contract.ts";
import { checkPools } from "../support/invariants.ts";
import { ALIAS_MUTANTS, MUTANTS, RANGE_MUTANTS, SLEEP_MUTANTS } from "../support/mutants.ts";

const WEIGHTS = {
  allocate: 8,
  free: 7,
  write: 2,
  copy: 2,
  read: 3,
  wait: 1,
  sync: 1,
  empty: 0.3,
  reopen: 0.4,
  graph: 1.5,
  riddle: 0.5,
  resizable: 0.7,
  resize: 1,
  sleep: 0.2,
  limit: 0.2,
};
const kind = fc.oneof(
  ...Object.entries(WEIGHTS).map(([name, w]) => ({ arbitrary: fc.constant(name), weight: w * 10 })),
);
const programs = fc.record({
  seed: fc.nat(),
  streams: fc.integer({ min: 1, max: 8 }),
  limit: fc.constantFrom(undefined, 16 * MiB, 32 * MiB),
  steps: fc.array(fc.tuple(kind, fc.nat(999), fc.nat(999), fc.nat(999)), {
    minLength: 40,
    maxLength: 150,
    size: "max",
  }),
});
const SIZES = [256, 64 * KiB, 512 * KiB, MiB, MiB, 2 * MiB, 3 * MiB, 4 * MiB, 8 * MiB];

function ifRoom(action, Refusal = OutOfMemoryError) {
  try {
    return action();
  } catch (error) {
    if (!(error instanceof Refusal)) throw error;
  }
}

/** Runs a program that is correct by CUDA's rules, and throws if any buffer ever holds bytes that are not its own. */
async function run(backend, { seed, streams: count, limit, steps }, { checkEachStep }) {
  const device = simulated({ seed });
  const { driver } = device.context;
  const pool = new MemoryPool(device, { backend, limit });
  const streams = [device.defaultStream, ...Array.from({ length: count - 1 }, () => device.createStream())];
  const live = [];
  const graphs = [];
  const wrong = [];
  // With so few addresses, views are unmapped all the time.
  const fewAddresses = seed % 2 === 0 && limit !== undefined;
  if (fewAddresses) driver.machine.gpus[0].addressCap = limit + 12 * MiB;
  const memory = fewAddresses ? undefined : pool.graphMemory();
  const budget = pool.budget({ limit: 24 * MiB });
  let tags = 0;

  /** Queues a check as another library would: by bare address. */
  function verify({ buffer: { address, byteLength }, tag }, stream) {
    device.context.call(() =>
      driver.machine.submit(stream.handle, () => {
        const byte = new Uint8Array(1);
        for (let at = byteLength - 1; at >= 0; at -= 256 * KiB) {
          driver.machine.space.read(0, address + at, byte);
          if (byte[0] !== tag) wrong.push(`0x${(address + at).toString(16)} is ${byte[0]}, not ${tag}`);
        }
      })
    );
  }

  function allocate(bytes, stream, make = () => pool.allocate(bytes, stream)) {
    const buffer = ifRoom(make);
    return buffer ? write({ buffer, uses: [] }, stream) : undefined;
  }

  /** Temporaries, of which some are used on a side stream that may or may not be joined before the next. */
  function useTemporaries(stream, side, choices) {
    let kept;
    for (const n of choices) {
      const item = allocate(SIZES[n % 9], n % 7 === 0 && side.graph ? side : stream);
      if (item !== undefined && n % 3 === 0 && side !== device.defaultStream) read(item, side);
      if (n % 2 === 0 && side.graph) stream.wait(side.record());
      if (kept !== undefined) verify(kept, kept.buffer.stream);
      kept?.buffer.free();
      kept = n % 5 < 3 ? item : void item?.buffer.free();
    }
    kept?.buffer.free();
  }

  function read(item, stream) {
    stream.wait(item.uses[0]);
    verify(item, stream);
    item.buffer.recordStream(stream);
    item.uses.push(stream.record());
  }

  function write(item, stream, source) {
    for (const event of [...item.uses, ...source?.uses.slice(0, 1) ?? []]) stream.wait(event);
    if (source === undefined) {
      (tags % 2 ? item.buffer : item.buffer.subarray(0)).fill(item.tag = ++tags % 200, { stream });
    } else {
      item.buffer.copyFrom(source.buffer, { stream, byteLength: item.buffer.byteLength });
      item.tag = source.tag;
      source.uses.push(stream.record());
    }
    item.uses = [stream.record()];
    verify(item, stream);
    item.uses.push(stream.record());
    return item;
  }

  for (const [action, a, b, c] of steps) {
    const stream = streams[a % count];
    const item = live[b % live.length];
    const other = live[c % live.length];
    const size = SIZES[b % SIZES.length];
    if (action === "allocate") {
      const make = [() => pool.tryAllocate(size, stream), () => budget.allocate(size, stream)][c % 8];
      live.push(...[allocate(size, stream, make) ?? []].flat());
    } else if (action === "resizable") {
      const make = () => pool.allocateResizable(size, { maxByteLength: 8 * MiB, stream });
      live.push(...[allocate(size, stream, make) ?? []].flat());
    } else if (action === "resize") {
      const resizable = live.findLast(({ buffer }) => "resize" in buffer);
      const grows = size > resizable?.buffer.byteLength;
      if (
        resizable && ifRoom(() => {
          resizable.buffer.resize(size);
          return true;
        }) && grows
      ) write(resizable, stream);
    } else if (action === "sleep") {
      if (backend !== "expandable") continue;
      await pool.sleep({ discard: item && c % 2 ? [item.buffer] : [] });
      if (other !== item) live.splice(c % live.length, 1)[0].buffer.free();
      await pool.wake();
      if (item && c % 2) write(item, stream);
      for (const each of live) read(each, stream);
    } else if (action === "limit") {
      if (!fewAddresses) ifRoom(() => pool.setLimit([16, 32, Infinity][b % 3] * MiB), RangeError);
    } else if (action === "riddle") {
      // Holes that add up to a request which none of them holds, so that `expandable` lends their pages.
      const row = [0, 1, 2, 3, 4].flatMap(() => allocate(2 * MiB, stream) ?? []);
      row.forEach((item, i) => i % 2 ? live.push(item) : item.buffer.free());
      live.push(...[allocate((3 + b % 4) * MiB, streams[c % 2 ? a % count : c % count]) ?? []].flat());
    } else if (action === "wait") stream.wait(streams[b % count].record());
    else if (action === "sync") stream.synchronize();
    else if (action === "empty") pool.emptyCache({ keep: b % 2 * 6 * MiB });
    else if (action === "reopen") {
      stream.close();
      if (a % count > 0) streams[a % count] = device.createStream();
    } else if (action === "graph") {
      if (b % 4 === 0) graphs.shift()?.close();
      else if (b % 4 > 1) graphs[c % graphs.length]?.launch(stream);
      else if (a % count > 0) {
        const temporaries = () => useTemporaries(stream, streams[(a + 1) % count], [b >> 2, c, a, b + c, a + c, a + b]);
        graphs.push(stream.capture(temporaries, { memory: c % 3 ? memory : undefined }));
        graphs.at(-1).launch(streams[c % count]);
      }
    } else if (item === undefined) continue;
    else if (action === "free") live.splice(b % live.length, 1)[0].buffer.free();
    else if (action === "write") write(item, stream);
    else if (action === "copy") {
      if (other !== item && other.buffer.byteLength >= item.buffer.byteLength) write(item, stream, other);
    } else read(item, stream);
    if (checkEachStep) checkPools(device);
  }
  device.synchronize();
  assert.deepEqual(wrong, [], "early reuse");
  for (const resource of [...live.map(({ buffer }) => buffer), ...graphs, memory]) resource?.[Symbol.dispose]();
  pool.emptyCache();
  const { reservedBytes, pageMoves } = pool.stats();
  assert.equal(reservedBytes, 0);
  device.close();
  assertNoLeaks(driver);
  return pageMoves;
}

const numRuns = Number(Deno.env.get("GPUPOOL_TEST_RUNS") ?? 60);

for (const backend of DEVICE_BACKENDS) {
  Deno.test(`Random programs on up to 8 streams find no early reuse [simulated, ${backend}]`, async () => {
    let lent = 0;
    const holds = async (program) => {
      const pages = await run(backend, program, { checkEachStep: program.seed % 4 < 2 });
      lent += pages ?? 0;
    };
    await fc.assert(fc.asyncProperty(programs, holds), { seed: 3, numRuns });
    if (backend === "expandable") assert.ok(lent > 2 * numRuns, `only ${lent} pages were lent`);
  });
}

const FAULTS = [["mempool", { ...MUTANTS, ...RANGE_MUTANTS }], ["expandable", {
  ...MUTANTS,
  ...ALIAS_MUTANTS,
  ...SLEEP_MUTANTS,
}]];

for (const [backend, mutants] of FAULTS) {
  for (const [fault, mutate] of Object.entries(mutants)) {
    Deno.test(`Random programs catch the corruption when ${fault} [simulated, ${backend}]`, async () => {
      using _ = mutate();
      for (const program of fc.sample(programs, { seed: 3, numRuns: 100 })) {
        const error = await run(backend, program, { checkEachStep: false }).catch((error) => error);
        if (/early reuse|Illegal address/.test(error?.message)) return;
      }
      assert.fail("No program noticed");
    });
  }
}

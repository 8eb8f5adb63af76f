// The slow paths, each with ten times as much in the pool. None should take much longer.
import { type DeviceBuffer, MemoryPool, type MemoryPoolOptions, OutOfMemoryError } from "../../mod.ts";
import { DEVICE_BACKENDS } from "../../src/resources/backends.ts";
import { formatCount, formatTable } from "../../src/util/table.ts";
import { KiB, MiB } from "../../src/util/size.ts";
import { formatTime, median } from "../../src/util/timing.ts";
import { device, group } from "../device.ts";
import { hostBytes } from "./host_memory.ts";

const REPEATS = 200;
const HOLE = 4 * KiB;

/** Sets up a pool that holds `count` of something, and returns the step to time. */
type Case = (count: number, cleanUp: DisposableStack) => (turn: number) => void | Promise<void>;

/** A pool that is at its limit, with `holes` free blocks between as many live ones. */
function riddled(
  backend: MemoryPoolOptions["backend"],
  holes: number,
  cleanUp: DisposableStack,
): [MemoryPool, DeviceBuffer[]] {
  const size = 2 * MiB * Math.ceil(holes * HOLE / MiB);
  const pool = cleanUp.use(new MemoryPool(device, { backend, limit: size, initialSize: size }));
  const buffers = Array.from({ length: size / HOLE }, () => pool.allocate(HOLE));
  return [pool, buffers.filter((buffer, i) => i % 2 === 0 || buffer.free())];
}

function failingAllocation(backend: MemoryPoolOptions["backend"]): Case {
  return (holes, cleanUp) => {
    const [pool] = riddled(backend, holes, cleanUp);
    return () => {
      try {
        pool.allocate(4 * MiB);
      } catch (error) {
        if (error instanceof OutOfMemoryError) return;
      }
      throw new Error("The request was meant to run out of memory");
    };
  };
}

function freeWhileBlocked(backend: MemoryPoolOptions["backend"]): Case {
  return (holes, cleanUp) => {
    const [pool, live] = riddled(backend, holes, cleanUp);
    const stride = Math.floor(live.length / REPEATS);
    pool.allocateAsync(4 * MiB).catch(() => {});
    return async (turn) => {
      live[turn * stride].free();
      // The waiter is tried again, and finds out that waiting for the GPU does not help, within these microtasks.
      for (let i = 0; i < 20; i++) await undefined;
    };
  };
}

const keep: Case = (buffers, cleanUp) => {
  const scope = cleanUp.use(new MemoryPool(device)).scope();
  const all = Array.from({ length: buffers }, () => scope.allocate(256));
  return (turn) => void scope.keep(all[turn]);
};

/** Every stream has a buffer live and one cached, and each miss grows the pool. */
const missAmongStreams: Case = (streams, cleanUp) => {
  // Under such a limit a segment is made for one request.
  const pool = cleanUp.use(new MemoryPool(device, { limit: "7GiB" }));
  for (let i = 0; i < streams; i++) {
    const stream = cleanUp.use(device.createStream());
    pool.allocate(256, stream);
    pool.allocate(256, stream).free();
  }
  return () => void pool.allocate(4 * MiB);
};

/** Every graph uses the same weights, and holds a temporary. */
const captureAmongGraphs: Case = (graphs, cleanUp) => {
  const pool = cleanUp.use(new MemoryPool(device));
  const stream = cleanUp.use(device.createStream());
  const weights = pool.allocate(256, stream);
  const capture = () =>
    void stream.capture(() => {
      using temporary = pool.allocate(256, stream);
      temporary.copyFrom(weights);
    });
  for (let i = 0; i < graphs; i++) capture();
  return capture;
};

/** Every other page is free, and no hole holds the request. */
const missAmongHoles: Case = (holes, cleanUp) => {
  const pool = cleanUp.use(new MemoryPool(device, { backend: "expandable" }));
  Array.from({ length: 2 * holes }, () => pool.allocate(2 * MiB)).forEach((buffer, i) => i % 2 && buffer.free());
  return () => void pool.allocate(4 * MiB);
};

/** The pool is at its limit, and each request has to have two free segments released. */
const regrowAmongSegments: Case = (segments, cleanUp) => {
  const pool = cleanUp.use(new MemoryPool(device, { backend: "malloc", limit: segments * MiB }));
  for (const buffer of Array.from({ length: segments }, () => pool.allocate(MiB))) buffer.free();
  return () => void pool.allocate(2 * MiB);
};

/** Every budget is full, and has a waiter. */
const freeAmongBudgets: Case = (budgets, cleanUp) => {
  const pool = cleanUp.use(new MemoryPool(device));
  const held = Array.from({ length: budgets }, () => {
    const budget = pool.budget({ limit: 256 });
    const buffer = budget.allocate(256);
    budget.allocateAsync(256).catch(() => {});
    return buffer;
  });
  return async (turn) => {
    held[turn].free();
    for (let i = 0; i < 20; i++) await undefined;
  };
};

async function milliseconds(setUp: Case, count: number): Promise<number> {
  using cleanUp = new DisposableStack();
  const step = setUp(count, cleanUp);
  const times: number[] = [];
  for (let turn = 0; turn < REPEATS; turn++) {
    const start = performance.now();
    const done = step(turn);
    if (done !== undefined) await done;
    times.push(performance.now() - start);
  }
  return median(times);
}

/** What the host keeps for each of `count` steps, whose results are held. */
function hostBytesEach(count: number, step: () => unknown): number {
  const held = new Array(count).fill(undefined);
  const before = hostBytes();
  for (let i = 0; i < count; i++) held[i] = step();
  return (hostBytes() - before) / held.length;
}

const CASES: [string, number, Case][] = [
  ...DEVICE_BACKENDS.flatMap((backend): [string, number, Case][] => [
    [`A failing allocation, ${backend}: holes`, 10_000, failingAllocation(backend)],
    [`free() while allocateAsync waits, ${backend}: holes`, 5_000, freeWhileBlocked(backend)],
  ]),
  ["scope.keep: buffers", 10_000, keep],
  ["A miss: streams", 100, missAmongStreams],
  ["A miss, expandable: holes", 1_000, missAmongHoles],
  ["Growing at the limit, malloc: segments", 2_000, regrowAmongSegments],
  ["A free that serves a waiter: budgets", 1_000, freeAmongBudgets],
  ["A capture: graphs", 400, captureAmongGraphs],
];

const rows = [["", "With", "Time", "With ten times as many", "Ratio"]];
for (const [name, count, setUp] of CASES) {
  // Once unmeasured, for V8.
  await milliseconds(setUp, count);
  const [few, many] = [await milliseconds(setUp, count), await milliseconds(setUp, 10 * count)];
  rows.push([name, formatCount(count), formatTime(few), formatTime(many), (many / few).toFixed(2)]);
}
console.log(`${group(device.name)}\n${formatTable(rows)}\n`);

using pool = new MemoryPool(device);
using scope = pool.scope();
const survivor = hostBytesEach(5_000, () => {
  using stream = device.createStream();
  return pool.allocate(256, stream);
});
console.log(`Host memory for a buffer that outlives its stream, the stream included: ${survivor.toFixed(0)} bytes`);
const freedEarly = hostBytesEach(1_000_000, () => scope.allocate(256).free());
console.log(`Host memory in a scope for each buffer that was freed early: ${freedEarly.toFixed(2)} bytes\n`);

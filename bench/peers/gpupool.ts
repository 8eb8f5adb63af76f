// gpupool's counterpart of peer_replay.cpp, with the same arguments and input. Each log gets a fresh process.
import { MemoryPool, type MemoryPoolOptions } from "../../mod.ts";
import { chooseDevice } from "../../src/cli/choose_device.ts";
import { leastLimit, leastRoom, measure } from "../../src/trace/measure.ts";
import { readRecording } from "../../src/trace/read.ts";
import { Replay } from "../../src/trace/replay.ts";
import type { Result } from "./result.ts";

const [peer, trace, mode] = Deno.args, backend = peer as MemoryPoolOptions["backend"];
const recording = await readRecording(await new Response(Deno.stdin.readable).bytes());
const { device } = chooseDevice("auto", { memory: "1TiB" });
const replay = new Replay(device, recording), peakLive = replay.peakRequestedBytes;

/** Every call into the driver that a pass makes, context checks included. */
function driverCalls(pool: MemoryPool): number {
  const driver = device.context.driver as unknown as Record<string, (...args: unknown[]) => unknown>;
  let calls = 0;
  for (const name of Object.getOwnPropertyNames(Object.getPrototypeOf(driver))) {
    const method = driver[name];
    driver[name] = (...args) => (calls++, method.apply(driver, args));
  }
  replay.pass(pool);
  return calls;
}

function speed(): Partial<Result> {
  const pool = new MemoryPool(device, { backend }),
    { cold, firstPassMs, warm, shortfall } = measure(device, pool, replay);
  if (warm === undefined) throw shortfall!.error;
  const [peakReserved, finalReserved] = [cold, warm.stats].map((stats) => (stats.driver ?? stats).peakReservedBytes);
  const callsPer100 = 100 * driverCalls(pool) / replay.operations;
  return {
    peakLive,
    peakReserved,
    finalReserved,
    firstPassMs,
    warmNsPerOp: warm.nsPerOp,
    earlyNsPerOp: warm.earlyNsPerOp,
    callsPer100,
  };
}

/** The last of `passes` that completes on a new pool, or undefined if the first does not. */
function lastPass(passes: number, limit?: number): { ms: number; pageMoves?: number } | undefined {
  using pool = new MemoryPool(device, { backend, limit });
  let last;
  while (passes-- > 0) {
    const before = pool.stats().pageMoves ?? 0, start = performance.now();
    if (replay.pass(pool) !== undefined) break;
    last = { ms: performance.now() - start, pageMoves: (pool.stats().pageMoves ?? 0) - before };
  }
  return last;
}

/** As the peers are measured: with the GPU filled so that only `room` is free. */
function squeezed(room: number, passes: number): number | undefined {
  const ballast = device.context.call((driver) => driver.malloc(device.memoryInfo().free - room));
  try {
    return lastPass(passes)?.ms;
  } finally {
    device.context.call((driver) => driver.free(ballast));
  }
}

function fit(): Partial<Result> {
  const room = leastRoom(peakLive, device.memoryInfo().free - 2 ** 26, (room) => squeezed(room, 1) !== undefined)!;
  const filled = { fitRatio: room / peakLive, tightPassMs: squeezed(room, 3) };
  const limited = lastPass(3, Math.floor(1.02 * peakLive));
  const limitRatio = leastLimit(device, { backend }, replay)! / peakLive;
  return { ...filled, limitRatio, limitedPassMs: limited?.ms, limitedPageMoves: limited?.pageMoves };
}

console.log(JSON.stringify({ peer, trace, ...(mode === "fit" ? fit() : speed()) }));

// gpupool's counterpart of peer_replay.cpp, with the same arguments and input. Each log gets a fresh process.
import { type DeviceBuffer, MemoryPool, type MemoryPoolOptions, type Stream } from "../../mod.ts";
import { chooseDevice } from "../../src/tools/cli/choose_device.ts";
import { completes, FIT_PASSES, leastRoom, measure } from "../../src/tools/trace/measure.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { Replay } from "../../src/tools/trace/replay.ts";
import type { Result } from "./result.ts";

/** The last reserve is read after at least this many. */
const LEAST_PASSES = 50;
/** As for the peers. */
const FIT_TOLERANCE = 0.005;

const [peer, trace, mode] = Deno.args;
const backend = peer as MemoryPoolOptions["backend"];
const recording = await readRecording(await new Response(Deno.stdin.readable).bytes());
const { device } = chooseDevice("auto", { memory: "1TiB" });
const replay = new Replay(device, recording);
const peakLive = replay.peakRequestedBytes;

/** Every call into the driver that a pass makes, context checks included. */
function driverCalls(pool: MemoryPool): number {
  const driver = device.context.driver as unknown as Record<string, (...args: unknown[]) => unknown>;
  let calls = 0;
  for (const name of Object.getOwnPropertyNames(Object.getPrototypeOf(driver))) {
    const method = driver[name];
    driver[name] = (...args) => {
      calls++;
      return method.apply(driver, args);
    };
  }
  replay.pass(pool);
  return calls;
}

function speed(): Partial<Result> {
  const pool = new MemoryPool(device, { backend });
  const { cold, firstPassMs, warm, shortfall } = measure(device, pool, replay);
  if (warm === undefined) throw shortfall!.error;
  completes(pool, replay, LEAST_PASSES - warm.stats.allocations / cold.allocations);
  const [peakReserved, finalReserved] = [cold, pool.stats()].map((stats) => (stats.driver ?? stats).peakReservedBytes);
  return {
    peakLive,
    peakReserved,
    finalReserved,
    firstPassMs,
    warmNsPerOp: warm.nsPerOp,
    earlyNsPerOp: warm.earlyNsPerOp,
    callsPer100: 100 * driverCalls(pool) / replay.operations,
  };
}

/** Reads each new buffer's pointer, as a caller of cuBLAS does. */
class PointerReader extends MemoryPool {
  override allocate(bytes: number, stream?: Stream): DeviceBuffer {
    const buffer = super.allocate(bytes, stream);
    if (buffer.pointer === null && bytes > 0) throw new Error("A buffer has no pointer");
    return buffer;
  }
}

function pointer(): Partial<Result> {
  return { pointerNsPerOp: measure(device, new PointerReader(device, { backend }), replay).warm?.nsPerOp };
}

/** The time of the last of several passes on a new pool, or undefined if any runs out of memory. */
function lastPassMs(limit?: number): number | undefined {
  using pool = new MemoryPool(device, { backend, limit });
  if (!completes(pool, replay, FIT_PASSES - 1)) return undefined;
  const start = performance.now();
  return completes(pool, replay, 1) ? performance.now() - start : undefined;
}

/** As the peers are measured: with the GPU filled so that only some room is free. */
function fit(): Partial<Result> {
  let tightPassMs: number | undefined;
  const fits = (room: number): boolean => {
    const ballast = device.context.call((driver) => driver.malloc(device.memoryInfo().free - room));
    const milliseconds = lastPassMs();
    device.context.call((driver) => driver.free(ballast));
    tightPassMs = milliseconds ?? tightPassMs;
    return milliseconds !== undefined;
  };
  const room = leastRoom(peakLive, device.memoryInfo().free - 2 ** 26, fits, FIT_TOLERANCE)!;
  const under = (ratio: number) => lastPassMs(Math.floor(ratio * peakLive));
  const limited = backend === "expandable" ? { msAt1015: under(1.015), msAt103: under(1.03) } : { msAt13: under(1.3) };
  return { fitRatio: room / peakLive, tightPassMs, ...limited };
}

console.log(JSON.stringify({ peer, trace, ...{ speed, pointer, fit }[mode ?? "speed"]!() }));

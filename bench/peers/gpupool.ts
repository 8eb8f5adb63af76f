// gpupool's counterpart of peer_replay.cpp, with the same arguments and input. Each log gets a fresh process.
import { type DeviceBuffer, MemoryPool, type MemoryPoolOptions, type Stream } from "../../mod.ts";
import { chooseDevice } from "../../src/tools/cli/choose_device.ts";
import { completes, leastRoom } from "../../src/tools/trace/measure.ts";
import { readRecording } from "../../src/tools/trace/read.ts";
import { Replay } from "../../src/tools/trace/replay.ts";
import { GiB } from "../../src/util/size.ts";
import type { Result } from "./result.ts";

/** As for the peers. */
const FIT_TOLERANCE = 0.005;

const [peer, trace, mode] = Deno.args;
const recording = await readRecording(await new Response(Deno.stdin.readable).bytes());
const { device } = chooseDevice("auto", { memory: "80GiB" });
const replay = new Replay(device, recording);
const peakLive = replay.peakRequestedBytes;
const options: MemoryPoolOptions = peer === "up-front"
  ? { initialSize: Math.min(48 * GiB, Math.floor(device.memoryInfo().free / 1024) * 768) }
  : { backend: peer as MemoryPoolOptions["backend"] };

class FillingPool extends MemoryPool {
  override allocate(bytes: number, stream?: Stream): DeviceBuffer {
    const buffer = super.allocate(bytes, stream);
    buffer.fill(0);
    return buffer;
  }
}

/** Makes one pass. `clock` is in milliseconds. */
function once(pool: MemoryPool, clock = () => performance.now()): Partial<Result> {
  const start = clock();
  let fifth: { operations: number; at: number } | undefined;
  const shortfall = replay.pass(pool, (operations) => {
    if (fifth === undefined && 5 * operations >= replay.operations) fifth = { operations, at: clock() };
  });
  device.synchronize();
  const end = clock();
  if (shortfall !== undefined) throw shortfall.error;
  const stats = pool.stats();
  return {
    startMs: fifth!.at - start,
    restNs: 1e6 * (end - fifth!.at) / (replay.operations - fifth!.operations),
    totalMs: end - start,
    reserve: options.initialSize ? 0 : (stats.driver ?? stats).peakReservedBytes / peakLive,
  };
}

/** A pass by a clock that runs only inside the driver's calls. */
function driverTime(): Partial<Result> {
  const pool = new MemoryPool(device, options);
  const driver = device.context.driver as unknown as Record<string, (...args: unknown[]) => unknown>;
  let milliseconds = 0;
  for (const name of Object.getOwnPropertyNames(Object.getPrototypeOf(driver))) {
    const method = driver[name];
    driver[name] = (...args) => {
      const start = performance.now();
      const result = method.apply(driver, args);
      milliseconds += performance.now() - start;
      return result;
    };
  }
  const { startMs, restNs } = once(pool, () => milliseconds);
  return { startDriverMs: startMs, restDriverNs: restNs };
}

/** As the peers are measured: with the GPU filled so that only some room is free. */
function fit(): Partial<Result> {
  const fits = (room: number): boolean => {
    const ballast = device.context.call((driver) => driver.malloc(device.memoryInfo().free - room));
    const pool = new MemoryPool(device, options);
    const completed = completes(pool, replay, 1);
    pool.close();
    device.context.call((driver) => driver.free(ballast));
    return completed;
  };
  return { fitRatio: leastRoom(peakLive, device.memoryInfo().free - 2 ** 26, fits, FIT_TOLERANCE)! / peakLive };
}

const MODES: Record<string, () => Partial<Result>> = {
  once: () => once(new MemoryPool(device, options)),
  busy: () => once(new FillingPool(device, options)),
  driver: driverTime,
  fit,
};

console.log(JSON.stringify({ peer, trace, ...MODES[mode]() }));

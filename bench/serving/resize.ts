// Growing a buffer by the same step at several sizes, in place and by copying.
import { type Device, MemoryPool } from "../../mod.ts";
import { formatTable } from "../../src/util/table.ts";
import { formatSize, GiB, MiB } from "../../src/util/size.ts";
import { formatTime, median } from "../../src/util/timing.ts";

const STEP = 2 * MiB;
const STEPS = 15;

function medianStep(device: Device, step: () => void): number {
  return median(Array.from({ length: STEPS }, () => {
    const start = performance.now();
    step();
    device.synchronize();
    return performance.now() - start;
  }));
}

function inPlace(device: Device, bytes: number): number {
  using pool = new MemoryPool(device);
  const buffer = pool.allocateResizable(bytes, { maxByteLength: 2 * bytes });
  return medianStep(device, () => buffer.resize(buffer.byteLength + STEP));
}

function byCopying(device: Device, bytes: number): number {
  using pool = new MemoryPool(device);
  let buffer = pool.allocate(bytes);
  return medianStep(device, () => {
    using old = buffer;
    buffer = pool.allocate(old.byteLength + STEP);
    buffer.copyFrom(old);
  });
}

export function resizeTable(device: Device): string {
  const rows = [64 * MiB, GiB, 8 * GiB].map((bytes) => [
    formatSize(bytes),
    ...[inPlace, byCopying].map((grow) => formatTime(grow(device, bytes))),
  ]);
  return formatTable([[`Adding ${formatSize(STEP)} to`, "resize()", "Allocate and copy"], ...rows]);
}

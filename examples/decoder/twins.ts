// What the simulated device runs in place of decoder.cu. An Int32Array truncates a quotient, as C does.
import type { SimulatedKernel, SimulatedLaunch } from "@gpupool/cuda/testing";
import { ADD, RELU, ROW_BYTES } from "./kernels.ts";
import { CONTEXT, POSITION_BYTES, VOCABULARY, WIDTH } from "./model.ts";

/** Reads `length` integers for each block of the launch. */
function readRows(gpu: SimulatedLaunch, address: number, length: number): Int32Array[] {
  const [blocks] = gpu.grid;
  const all = gpu.read(address, new Int32Array(blocks * length));
  return Array.from({ length: blocks }, (_, block) => all.subarray(block * length, (block + 1) * length));
}

function writeRows(gpu: SimulatedLaunch, address: number, rows: Int32Array[]): void {
  rows.forEach((row, block) => gpu.write(address + block * row.byteLength, row));
}

function embed(gpu: SimulatedLaunch, x: number, rows: number, tokens: number, positions: number): void {
  const results = readRows(gpu, rows, ROW_BYTES / 4).map(([token, position]) => {
    const what = gpu.read(tokens + token * WIDTH, new Int8Array(WIDTH));
    const where = gpu.read(positions + position * WIDTH, new Int8Array(WIDTH));
    return new Int32Array(what).map((value, i) => value + where[i]);
  });
  writeRows(gpu, x, results);
}

function normalize(gpu: SimulatedLaunch, out: number, x: number): void {
  const results = readRows(gpu, x, WIDTH).map((row) => {
    const largest = row.reduce((most, value) => Math.max(most, Math.abs(value)), 1);
    return row.map((value) => value * 127 / largest);
  });
  writeRows(gpu, out, results);
}

function linear(gpu: SimulatedLaunch, out: number, x: number, matrix: number, inputs: number, finish: number): void {
  const [outputs] = gpu.block;
  const weights = gpu.read(matrix, new Int8Array(inputs * outputs));
  const before = finish === ADD ? readRows(gpu, out, outputs) : undefined;
  const results = readRows(gpu, x, inputs).map((row, block) => {
    const result = before?.[block] ?? new Int32Array(outputs);
    for (let column = 0; column < outputs; column++) {
      let sum = 0;
      for (let i = 0; i < inputs; i++) sum += row[i] * weights[i * outputs + column];
      result[column] += finish === RELU ? Math.max(sum >> 8, 0) : sum >> 8;
    }
    return result;
  });
  writeRows(gpu, out, results);
}

function attend(gpu: SimulatedLaunch, out: number, qkv: number, cache: number, rows: number, layer: number): void {
  const projections = readRows(gpu, qkv, 3 * WIDTH);
  const keyAt = (position: number): number => position * POSITION_BYTES / 4 + layer * 2 * WIDTH;
  const results = readRows(gpu, rows, ROW_BYTES / 4).map(([, position, slot], block) => {
    const query = projections[block];
    const start = cache + slot * CONTEXT * POSITION_BYTES;
    gpu.write(start + keyAt(position) * 4, query.subarray(WIDTH));
    const past = gpu.read(start, new Int32Array(keyAt(position) + 2 * WIDTH));

    const scores = new Int32Array(position + 1).map((_, p) => {
      let dot = 0;
      const key = keyAt(p);
      for (let k = 0; k < WIDTH; k++) dot += query[k] * past[key + k];
      return dot >> 15;
    });
    const best = Math.max(...scores);
    const sums = new Int32Array(WIDTH);
    let total = 0;
    scores.forEach((score, p) => {
      const share = 256 >> Math.min(best - score, 9);
      const value = keyAt(p) + WIDTH;
      for (let i = 0; i < WIDTH; i++) sums[i] += share * past[value + i];
      total += share;
    });
    return sums.map((sum) => sum / total);
  });
  writeRows(gpu, out, results);
}

function choose(gpu: SimulatedLaunch, tokens: number, logits: number): void {
  gpu.write(tokens, Int32Array.from(readRows(gpu, logits, VOCABULARY), (row) => row.indexOf(Math.max(...row))));
}

export const TWINS: Readonly<Record<string, SimulatedKernel>> = { embed, normalize, linear, attend, choose };

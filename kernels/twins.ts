// The CPU twins of churn.cu. `f` rounds where the GPU does; a store into a Float32Array rounds by itself.
import { scramble } from "../src/util/random.ts";
import type { SimulatedLaunch } from "../src/simulated/kernel.ts";
import type { SIGNATURES } from "./signatures.ts";
import { Slice } from "./slice.ts";

const f = Math.fround;

function uniform(key: number, index: number): number {
  return (scramble(key + index) >>> 8) / 8388608 - 1;
}

export const TWINS: Record<keyof typeof SIGNATURES, (launch: SimulatedLaunch, ...args: number[]) => void> = {
  set_plan(gpu, plan, step, rows): void {
    gpu.write(plan, Uint32Array.of(step, rows));
  },

  initialize(gpu, weights, count, seed): void {
    gpu.write(weights, Float32Array.from({ length: count }, (_, i) => 0.5 * uniform(scramble(seed), i)));
  },

  sample(gpu, xAt, targetAt, seed, ...slice): void {
    const s = new Slice(gpu, slice);
    const x = s.empty();
    const target = s.empty();
    const key = scramble(scramble(seed) + s.step) + s.first * s.width;
    for (let i = 0; i < x.length; i++) x[i] = uniform(key, i);
    for (let i = 0; i < x.length; i++) target[i] = f(f(x[i] * Math.abs(x[i])) + 0.5 * x[s.along(i, 1)]) + 0.25;
    s.store(xAt, x);
    s.store(targetAt, target);
  },

  affine(gpu, zAt, xAt, weightsAt, ...slice): void {
    const s = new Slice(gpu, slice);
    const { width } = s;
    const x = s.load(xAt);
    const z = s.empty();
    const w = gpu.read(weightsAt, new Float32Array(3 * width));
    for (let i = 0; i < z.length; i++) {
      const own = i % width;
      z[i] = f(f(w[own] * x[i]) + f(w[width + own] * x[s.along(i, 1)])) + w[2 * width + own];
    }
    s.store(zAt, z);
  },

  activate(gpu, aAt, zAt, ...slice): void {
    const s = new Slice(gpu, slice);
    const z = s.load(zAt);
    for (let i = 0; i < z.length; i++) z[i] /= f(1 + Math.abs(z[i]));
    s.store(aAt, z);
  },

  add_scaled(gpu, sumAt, xAt, yAt, scale, ...slice): void {
    const s = new Slice(gpu, slice);
    const x = s.load(xAt);
    const y = s.load(yAt);
    for (let i = 0; i < x.length; i++) x[i] += f(scale * y[i]);
    s.store(sumAt, x);
  },

  activate_backward(gpu, dzAt, dyAt, zAt, scale, ...slice): void {
    const s = new Slice(gpu, slice);
    const dy = s.load(dyAt);
    const z = s.load(zAt);
    for (let i = 0; i < z.length; i++) {
      const spread = f(1 + Math.abs(z[i]));
      dy[i] = f(scale * dy[i]) / f(spread * spread);
    }
    s.store(dzAt, dy);
  },

  affine_backward(gpu, dxAt, dyAt, dzAt, weightsAt, ...slice): void {
    const s = new Slice(gpu, slice);
    const { width } = s;
    const dy = s.load(dyAt);
    const dz = s.load(dzAt);
    const w = gpu.read(weightsAt, new Float32Array(3 * width));
    for (let i = 0; i < dy.length; i++) {
      const before = s.along(i, -1);
      dy[i] = f(dy[i] + f(w[i % width] * dz[i])) + f(w[width + before % width] * dz[before]);
    }
    s.store(dxAt, dy);
  },

  sum_squares(gpu, sumsAt, errorAt, ...slice): void {
    const s = new Slice(gpu, slice);
    const error = s.load(errorAt);
    const sums = new Float32Array(s.width);
    if (s.first > 0) gpu.read(sumsAt, sums);
    for (let i = 0; i < error.length; i++) sums[i % s.width] += f(error[i] * error[i]);
    gpu.write(sumsAt, sums);
  },

  accumulate(gpu, gradientAt, dzAt, xAt, ...slice): void {
    const s = new Slice(gpu, slice);
    const { width } = s;
    const dz = s.load(dzAt);
    const x = s.load(xAt);
    const gradient = new Float32Array(3 * width);
    if (s.first > 0) gpu.read(gradientAt, gradient);
    for (let i = 0; i < dz.length; i++) {
      const own = i % width;
      gradient[own] += f(dz[i] * x[i]);
      gradient[width + own] += f(dz[i] * x[s.along(i, 1)]);
      gradient[2 * width + own] += dz[i];
    }
    gpu.write(gradientAt, gradient);
  },

  update(gpu, weightsAt, gradientAt, count, rate, plan): void {
    const weights = gpu.read(weightsAt, new Float32Array(count));
    const gradient = gpu.read(gradientAt, new Float32Array(count));
    const scale = f(rate / gpu.read(plan, new Uint32Array(2))[1]);
    for (let i = 0; i < count; i++) weights[i] -= f(scale * gradient[i]);
    gpu.write(weightsAt, weights);
  },
};

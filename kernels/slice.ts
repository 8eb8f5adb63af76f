import type { SimulatedLaunch } from "../src/simulated/kernel.ts";
import { type Dtype, DTYPES } from "./signatures.ts";

/** The rows of a batch that one launch of a CPU twin works on, with loads and stores in their element type. */
export class Slice {
  readonly step: number;
  readonly first: number;
  readonly rows: number;
  readonly width: number;
  readonly #launch: SimulatedLaunch;
  readonly #dtype: Dtype;

  constructor(launch: SimulatedLaunch, [plan, first, capacity, width, dtype]: number[]) {
    const [step, rows] = launch.read(plan, new Uint32Array(2));
    this.step = step;
    this.first = first;
    this.rows = Math.max(0, Math.min(capacity, rows - first));
    this.width = width;
    this.#launch = launch;
    this.#dtype = DTYPES[dtype];
  }

  /** The element `by` features along in the same row, wrapping round. */
  along(i: number, by: number): number {
    const f = i % this.width;
    return i - f + (f + this.width + by) % this.width;
  }

  empty(): Float32Array<ArrayBuffer> {
    return new Float32Array(this.rows * this.width);
  }

  load(address: number): Float32Array {
    const values = this.empty();
    if (this.#dtype === "f32") return this.#launch.read(address, values);
    if (this.#dtype === "f16") values.set(this.#launch.read(address, new Float16Array(values.length)));
    else {
      const halves = this.#launch.read(address, new Uint16Array(values.length));
      const bits = new Uint32Array(values.buffer);
      for (let i = 0; i < bits.length; i++) bits[i] = halves[i] << 16;
    }
    return values;
  }

  store(address: number, values: Float32Array): void {
    if (this.#dtype === "f32") return this.#launch.write(address, values);
    if (this.#dtype === "f16") return this.#launch.write(address, new Float16Array(values));
    const bits = new Uint32Array(values.buffer);
    const halves = new Uint16Array(bits.length);
    for (let i = 0; i < bits.length; i++) halves[i] = (bits[i] + 0x7fff + (bits[i] >>> 16 & 1)) >>> 16;
    this.#launch.write(address, halves);
  }
}

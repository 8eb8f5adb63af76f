// The network and its data. Every rank begins with the same weights, and makes its own slice of each batch.
import type { Device, DeviceBuffer, Kernel, LaunchOptions, MemoryPool, Stream } from "../../mod.ts";
import type { Place } from "./launch.ts";
import { PTX } from "./model.ptx.ts";

// As in model.cu.
const INPUTS = 16;
const HIDDEN = 64;
const WEIGHTS = HIDDEN * INPUTS + HIDDEN;
const BATCH = 256;
const RATE = 0.2;
const BLOCK = 128;

/** From -1 to 1, and the same in every process. */
function noise(index: number): number {
  return Math.sin(index * 12.9898) * 43758.5453 % 1;
}

function sample(index: number): number[] {
  const inputs = Array.from({ length: INPUTS }, (_, k) => noise(WEIGHTS + index * INPUTS + k));
  return [...inputs, Math.sin(inputs[0] + inputs[1]) - inputs[2] / 2];
}

export class Model {
  readonly #pool: MemoryPool;
  readonly #stream: Stream;
  readonly #weights: DeviceBuffer;
  readonly #activate: Kernel<["buffer", "buffer", "buffer", "u32"]>;
  readonly #compare: Kernel<["buffer", "buffer", "buffer", "buffer", "u32"]>;
  readonly #differentiate: Kernel<["buffer", "buffer", "buffer", "buffer", "buffer", "u32"]>;
  readonly #descend: Kernel<["buffer", "buffer", "f32"]>;

  constructor(device: Device, pool: MemoryPool, stream: Stream) {
    const module = device.loadModule(PTX);
    this.#activate = module.kernel("activate", ["buffer", "buffer", "buffer", "u32"]);
    this.#compare = module.kernel("compare", ["buffer", "buffer", "buffer", "buffer", "u32"]);
    this.#differentiate = module.kernel("differentiate", ["buffer", "buffer", "buffer", "buffer", "buffer", "u32"]);
    this.#descend = module.kernel("descend", ["buffer", "buffer", "f32"]);
    this.#pool = pool;
    this.#stream = stream;
    this.#weights = pool.allocate(4 * WEIGHTS, stream);
    this.#weights.write(Float32Array.from({ length: WEIGHTS }, (_, i) => noise(i) / 4));
  }

  #threads(count: number): LaunchOptions {
    return { grid: Math.max(1, Math.ceil(count / BLOCK)), block: BLOCK, stream: this.#stream };
  }

  /** This rank's part of the sums over a step's batch. */
  gradients(step: number, { rank, worldSize }: Place): DeviceBuffer {
    const [first, end] = [rank, rank + 1].map((edge) => Math.floor(BATCH * edge / worldSize));
    const rows = end - first;
    const data = Float32Array.from(Array.from({ length: rows }, (_, row) => sample(step * BATCH + first + row)).flat());
    using scope = this.#pool.scope(this.#stream);
    const samples = scope.allocate(data.byteLength);
    const hidden = scope.allocate(4 * rows * HIDDEN);
    const errors = scope.allocate(4 * rows);
    const gradients = scope.allocate(4 * (WEIGHTS + 1));
    const weights = this.#weights;
    samples.write(data);
    this.#activate.launch(this.#threads(rows * HIDDEN), hidden, samples, weights, rows);
    this.#compare.launch(this.#threads(rows), errors, hidden, samples, weights, rows);
    this.#differentiate.launch(this.#threads(WEIGHTS + 1), gradients, errors, hidden, samples, weights, rows);
    return scope.keep(gradients);
  }

  update(gradients: DeviceBuffer): void {
    this.#descend.launch(this.#threads(WEIGHTS), this.#weights, gradients, RATE / BATCH);
  }

  async loss(gradients: DeviceBuffer): Promise<number> {
    return (await gradients.readAsync(new Float32Array(1), { offset: 4 * WEIGHTS }))[0] / BATCH;
  }

  async norm(): Promise<number> {
    return Math.hypot(...await this.#weights.readAsync(new Float32Array(WEIGHTS)));
  }
}

import { type Dtype, DTYPES, SIGNATURES } from "../../../../kernels/signatures.ts";
import type { Kernel, LaunchOptions, Module, Stream } from "../../../device/api.ts";
import type { Tensor } from "./allocators.ts";
import type { Meter } from "./meter.ts";

export interface NetworkOptions {
  readonly width: number;
  readonly seed: number;
  readonly dtype: Dtype;
  readonly microBatches: number;
  readonly checkpoint: boolean;
}

export const LAYERS = 32;
/** With checkpointing, only the input of every this many layers is kept. */
const SEGMENT = 4;
const RESIDUAL_SCALE = 0.25;
const LEARNING_RATE = 0.25;
const THREADS = 256;

type Kernels = { [Name in keyof typeof SIGNATURES]: Kernel<typeof SIGNATURES[Name]> };

/** The rows of a batch that go through the network together. */
interface Slice {
  readonly bytes: number;
  readonly shape: LaunchOptions;
  readonly args: readonly [plan: Tensor, first: number, capacity: number, width: number, dtype: number];
}

/** What a layer's backward pass needs from its forward pass. */
interface Saved {
  readonly x: Tensor;
  readonly z: Tensor;
}

/** A residual network, y = x + softsign(w·x + u·x_next + b) / 4 in each layer, trained by gradient descent. */
export class Network {
  readonly #options: NetworkOptions;
  readonly #memory: Meter;
  readonly #stream: Stream;
  readonly #kernels: Kernels;
  readonly #plan: Tensor;
  readonly #squaredErrors: Tensor;
  readonly #weights: Tensor[];
  readonly #perWeight: LaunchOptions;

  constructor(module: Module, stream: Stream, memory: Meter, options: NetworkOptions) {
    const { width, seed } = options;
    this.#options = options;
    this.#memory = memory;
    this.#stream = stream;
    this.#kernels = Object.fromEntries(
      Object.entries(SIGNATURES).map(([name, parameters]) => [name, module.kernel(name, parameters)]),
    ) as unknown as Kernels;
    this.#perWeight = this.#shape(3 * width);
    this.#plan = memory.allocate(8, "lasting");
    this.#squaredErrors = memory.allocate(4 * width, "lasting");
    this.#weights = Array.from({ length: LAYERS }, (_, layer) => {
      const weights = memory.allocate(12 * width, "lasting");
      this.#kernels.initialize.launch(this.#perWeight, weights, 3 * width, (seed * LAYERS + layer) >>> 0);
      return weights;
    });
  }

  #shape(threads: number): LaunchOptions {
    return { grid: Math.ceil(threads / THREADS), block: THREADS, stream: this.#stream };
  }

  /** Chooses the next step's data and batch size. */
  plan(step: number, rows: number): void {
    this.#kernels.set_plan.launch({ grid: 1, block: 1, stream: this.#stream }, this.#plan, step, rows);
  }

  /** Queues one training step, with tensors that hold `rows`: at least as many as planned. */
  step(rows: number): void {
    const { width, dtype, microBatches } = this.#options;
    const most = Math.ceil(rows / microBatches);
    const gradients: Tensor[] = [];
    for (let first = 0; first < rows; first += most) {
      const capacity = Math.min(most, rows - first);
      this.#accumulate(gradients, {
        bytes: capacity * width * (dtype === "f32" ? 4 : 2),
        shape: this.#shape(capacity * width),
        args: [this.#plan, first, capacity, width, DTYPES.indexOf(dtype)],
      });
    }
    gradients.forEach((gradient, layer) => {
      this.#kernels.update.launch(
        this.#perWeight,
        this.#weights[layer],
        gradient,
        3 * width,
        LEARNING_RATE,
        this.#plan,
      );
      this.#memory.free(gradient);
    });
  }

  /** Runs one slice forward and backward, adding to the gradients and the loss. */
  #accumulate(gradients: Tensor[], slice: Slice): void {
    const { checkpoint, seed, width } = this.#options;
    const memory = this.#memory;
    const kernels = this.#kernels;
    let x = memory.allocate(slice.bytes);
    const target = memory.allocate(slice.bytes);
    const saved: Saved[] = [];
    const checkpoints: Tensor[] = [];
    kernels.sample.launch(slice.shape, x, target, seed, ...slice.args);
    for (let layer = 0; layer < LAYERS; layer++) {
      const z = this.#affine(layer, x, slice);
      const y = this.#output(x, z, slice);
      if (!checkpoint) saved.push({ x, z });
      else if (layer % SEGMENT !== 0) memory.free(x, z);
      else {
        checkpoints.push(x);
        memory.free(z);
      }
      x = y;
    }

    let dy = memory.allocate(slice.bytes);
    kernels.add_scaled.launch(slice.shape, dy, x, target, -1, ...slice.args);
    kernels.sum_squares.launch(this.#shape(width), this.#squaredErrors, dy, ...slice.args);
    memory.free(x, target);
    for (let layer = LAYERS - 1; layer >= 0; layer--) {
      if (saved.length === 0) saved.push(...this.#recompute(layer + 1 - SEGMENT, checkpoints.pop()!, slice));
      dy = this.#backward(layer, saved.pop()!, dy, gradients[layer] ??= memory.allocate(12 * width, "lasting"), slice);
    }
    memory.free(dy);
  }

  #affine(layer: number, x: Tensor, { bytes, shape, args }: Slice): Tensor {
    const z = this.#memory.allocate(bytes);
    this.#kernels.affine.launch(shape, z, x, this.#weights[layer], ...args);
    return z;
  }

  #output(x: Tensor, z: Tensor, { bytes, shape, args }: Slice): Tensor {
    const a = this.#memory.allocate(bytes);
    const y = this.#memory.allocate(bytes);
    this.#kernels.activate.launch(shape, a, z, ...args);
    this.#kernels.add_scaled.launch(shape, y, x, a, RESIDUAL_SCALE, ...args);
    this.#memory.free(a);
    return y;
  }

  #recompute(firstLayer: number, input: Tensor, slice: Slice): Saved[] {
    const saved: Saved[] = [];
    for (let layer = firstLayer; layer < firstLayer + SEGMENT; layer++) {
      const last = saved.at(-1);
      const x = last === undefined ? input : this.#output(last.x, last.z, slice);
      saved.push({ x, z: this.#affine(layer, x, slice) });
    }
    return saved;
  }

  /** Frees what it is given, and returns the gradient of the layer's input. */
  #backward(layer: number, { x, z }: Saved, dy: Tensor, gradient: Tensor, { bytes, shape, args }: Slice): Tensor {
    const memory = this.#memory;
    const kernels = this.#kernels;
    const dz = memory.allocate(bytes);
    kernels.activate_backward.launch(shape, dz, dy, z, RESIDUAL_SCALE, ...args);
    kernels.accumulate.launch(this.#perWeight, gradient, dz, x, ...args);
    memory.free(z, x);
    const dx = memory.allocate(bytes);
    kernels.affine_backward.launch(shape, dx, dy, dz, this.#weights[layer], ...args);
    memory.free(dy, dz);
    return dx;
  }

  /** Waits for the step, and returns its mean squared error. */
  loss(rows: number): number {
    const sums = new Float32Array(this.#options.width);
    this.#squaredErrors.read(sums);
    let total = 0;
    for (let i = 0; i < sums.length; i++) total += sums[i];
    return total / (rows * sums.length);
  }

  readWeights(): Float32Array {
    const count = 3 * this.#options.width;
    const all = new Float32Array(LAYERS * count);
    this.#weights.forEach((weights, layer) => weights.read(all.subarray(layer * count, (layer + 1) * count)));
    return all;
  }

  free(): void {
    this.#memory.free(this.#plan, this.#squaredErrors, ...this.#weights);
  }
}

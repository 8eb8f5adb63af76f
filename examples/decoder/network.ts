// The model on the GPU: the graphs of a decode step for each batch size.
import type { Device, DeviceBuffer, Graph, MemoryPool, Stream } from "@gpupool/cuda";
import { PTX } from "./decoder.ptx.ts";
import { ADD, findKernels, type Kernels, RELU, ROW_BYTES, STORE } from "./kernels.ts";
import { cutStage, cutTensors, HIDDEN, type Layer, LOGITS_BYTES, type Tensors, VOCABULARY, WIDTH } from "./model.ts";
import type { Weights } from "./weights.ts";

export const MAX_BATCH = 8;

type Block = Pick<Layer<DeviceBuffer>, "up" | "down">;

/** One sequence's part in a step. */
export interface Row {
  readonly token: number;
  readonly position: number;
  readonly slot: number;
}

export interface NetworkParts {
  readonly device: Device;
  readonly pool: MemoryPool;
  readonly stream: Stream;
  readonly weights: Weights;
  /** The key-value cache. It may grow later, but must not move. */
  readonly cache: DeviceBuffer;
}

export class Network implements Disposable {
  readonly #parts: NetworkParts;
  readonly #kernels: Kernels;
  readonly #tensors: Tensors<DeviceBuffer>;
  // Every graph has the same inputs and outputs, of which a small batch uses only the start.
  readonly #rows: DeviceBuffer;
  readonly #x: DeviceBuffer;
  readonly #logits: DeviceBuffer;
  readonly #tokens: DeviceBuffer;
  readonly #graphs = new Map<number, Graph[]>();
  readonly #owned: DisposableStack;

  constructor(parts: NetworkParts) {
    const { device, pool, stream } = this.#parts = parts;
    using owned = new DisposableStack();
    function allocate(label: string, bytes: number): DeviceBuffer {
      const buffer = owned.use(pool.allocate(bytes, stream));
      buffer.label = label;
      return buffer;
    }
    this.#kernels = findKernels(owned.use(device.loadModule(PTX)));

    this.#tensors = cutTensors(parts.weights.base);
    const stages = parts.weights.stages.map(cutStage);

    this.#x = allocate("step", MAX_BATCH * WIDTH * 4);
    this.#rows = allocate("step", MAX_BATCH * ROW_BYTES);
    this.#logits = allocate("step", MAX_BATCH * LOGITS_BYTES);
    this.#tokens = allocate("step", MAX_BATCH * 4);

    // Only one graph runs at a time, so together they need no more for temporaries than the largest does.
    const memory = owned.use(pool.graphMemory());
    for (let batch = 1; batch <= MAX_BATCH; batch++) {
      // All that a graph uses has to be on the GPU at once, so each stage has its own.
      const steps = [
        () => this.#layers(batch),
        ...stages.map((blocks) => () => blocks.forEach((block) => this.#feedForward(batch, block))),
        () => this.#head(batch),
      ];
      this.#graphs.set(batch, steps.map((part) => owned.use(stream.capture(part, { memory }))));
    }
    this.#owned = owned.move();
  }

  /** Buffers that each step writes before it reads them, so their bytes need not survive a sleep. */
  get scratch(): DeviceBuffer[] {
    return [this.#rows, this.#x, this.#logits, this.#tokens];
  }

  /** Runs one token of each sequence, and resolves with the token that follows each. */
  step(rows: readonly Row[]): Promise<Int32Array> {
    this.#rows.write(new Int32Array(rows.flatMap(({ token, position, slot }) => [token, position, slot])));
    for (const graph of this.#graphs.get(rows.length)!) graph.launch();
    // read() would hold up every other request until the GPU had finished.
    return this.#tokens.readAsync(new Int32Array(rows.length));
  }

  /** Queues a copy of one row's logits from the last step. */
  copyLogits(row: number, target: DeviceBuffer, offset: number): void {
    target.copyFrom(this.#logits, { offset, sourceOffset: row * LOGITS_BYTES, byteLength: LOGITS_BYTES });
  }

  #temporary(batch: number, width: number): DeviceBuffer {
    return this.#parts.pool.allocate(batch * width * 4);
  }

  #layers(batch: number): void {
    const { embed, normalize, linear, attend } = this.#kernels;
    const { tokens, positions, layers } = this.#tensors;
    const threads = (block: number) => ({ grid: batch, block });
    embed.launch(threads(WIDTH), this.#x, this.#rows, tokens, positions);
    for (const [index, layer] of layers.entries()) {
      using normal = this.#temporary(batch, WIDTH);
      using qkv = this.#temporary(batch, 3 * WIDTH);
      using attended = this.#temporary(batch, WIDTH);
      normalize.launch(threads(WIDTH), normal, this.#x);
      linear.launch(threads(3 * WIDTH), qkv, normal, layer.qkv, WIDTH, STORE);
      attend.launch(threads(WIDTH), attended, qkv, this.#parts.cache, this.#rows, index);
      linear.launch(threads(WIDTH), this.#x, attended, layer.mix, WIDTH, ADD);
      this.#feedForward(batch, layer);
    }
  }

  #feedForward(batch: number, { up, down }: Block): void {
    const { normalize, linear } = this.#kernels;
    using normal = this.#temporary(batch, WIDTH);
    using hidden = this.#temporary(batch, HIDDEN);
    normalize.launch({ grid: batch, block: WIDTH }, normal, this.#x);
    linear.launch({ grid: batch, block: HIDDEN }, hidden, normal, up, WIDTH, RELU);
    linear.launch({ grid: batch, block: WIDTH }, this.#x, hidden, down, HIDDEN, ADD);
  }

  #head(batch: number): void {
    const { normalize, linear, choose } = this.#kernels;
    using normal = this.#temporary(batch, WIDTH);
    normalize.launch({ grid: batch, block: WIDTH }, normal, this.#x);
    linear.launch({ grid: batch, block: VOCABULARY }, this.#logits, normal, this.#tensors.head, WIDTH, STORE);
    choose.launch({ grid: batch, block: 1 }, this.#tokens, this.#logits);
  }

  [Symbol.dispose](): void {
    this.#owned.dispose();
  }
}

// The model on the GPU: its weights, and one graph of a whole decode step for each batch size.
import type { Device, DeviceBuffer, Graph, MemoryPool, Stream } from "@gpupool/cuda";
import { PTX } from "./decoder.ptx.ts";
import { ADD, findKernels, type Kernels, RELU, ROW_BYTES, STORE } from "./kernels.ts";
import { cutTensors, HIDDEN, LOGITS_BYTES, type Tensors, VOCABULARY, WIDTH } from "./model.ts";

export const MAX_BATCH = 8;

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
  readonly weights: Int8Array;
  /** The key-value cache. It may grow later, but must not move. */
  readonly cache: DeviceBuffer;
}

export class Network implements Disposable {
  readonly #parts: NetworkParts;
  readonly #kernels: Kernels;
  readonly #tensors: Tensors<DeviceBuffer>;
  // Every graph has the same inputs and outputs, of which a small batch uses only the start.
  readonly #rows: DeviceBuffer;
  readonly #logits: DeviceBuffer;
  readonly #tokens: DeviceBuffer;
  readonly #graphs = new Map<number, Graph>();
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

    // One allocation and one upload, however many tensors there are.
    const weights = allocate("weights", parts.weights.byteLength);
    weights.write(parts.weights);
    this.#tensors = cutTensors(weights);

    this.#rows = allocate("step", MAX_BATCH * ROW_BYTES);
    this.#logits = allocate("step", MAX_BATCH * LOGITS_BYTES);
    this.#tokens = allocate("step", MAX_BATCH * 4);

    // Only one graph runs at a time, so together they need no more for temporaries than the largest does.
    const memory = owned.use(pool.graphMemory());
    for (let batch = 1; batch <= MAX_BATCH; batch++) {
      this.#graphs.set(batch, owned.use(stream.capture(() => this.#forward(batch), { memory })));
    }
    this.#owned = owned.move();
  }

  /** Buffers that each step writes before it reads them, so their bytes need not survive a sleep. */
  get scratch(): DeviceBuffer[] {
    return [this.#rows, this.#logits, this.#tokens];
  }

  /** Runs one token of each sequence, and resolves with the token that follows each. */
  step(rows: readonly Row[]): Promise<Int32Array> {
    this.#rows.write(new Int32Array(rows.flatMap(({ token, position, slot }) => [token, position, slot])));
    this.#graphs.get(rows.length)!.launch();
    // read() would hold up every other request until the GPU had finished.
    return this.#tokens.readAsync(new Int32Array(rows.length));
  }

  /** Queues a copy of one row's logits from the last step. */
  copyLogits(row: number, target: DeviceBuffer, offset: number): void {
    target.copyFrom(this.#logits, { offset, sourceOffset: row * LOGITS_BYTES, byteLength: LOGITS_BYTES });
  }

  #forward(batch: number): void {
    const { pool, stream, cache } = this.#parts;
    const { embed, normalize, linear, attend, choose } = this.#kernels;
    const { tokens, positions, layers, head } = this.#tensors;
    const threads = (block: number) => ({ grid: batch, block, stream });
    const temporary = (width: number): DeviceBuffer => pool.allocate(batch * width * 4, stream);

    using x = temporary(WIDTH);
    using normal = temporary(WIDTH);
    embed.launch(threads(WIDTH), x, this.#rows, tokens, positions);
    for (const [index, layer] of layers.entries()) {
      using qkv = temporary(3 * WIDTH);
      using attended = temporary(WIDTH);
      normalize.launch(threads(WIDTH), normal, x);
      linear.launch(threads(3 * WIDTH), qkv, normal, layer.qkv, WIDTH, STORE);
      attend.launch(threads(WIDTH), attended, qkv, cache, this.#rows, index);
      linear.launch(threads(WIDTH), x, attended, layer.mix, WIDTH, ADD);

      using hidden = temporary(HIDDEN);
      normalize.launch(threads(WIDTH), normal, x);
      linear.launch(threads(HIDDEN), hidden, normal, layer.up, WIDTH, RELU);
      linear.launch(threads(WIDTH), x, hidden, layer.down, HIDDEN, ADD);
    }
    normalize.launch(threads(WIDTH), normal, x);
    linear.launch(threads(VOCABULARY), this.#logits, normal, head, WIDTH, STORE);
    choose.launch(threads(1), this.#tokens, this.#logits);
  }

  [Symbol.dispose](): void {
    this.#owned.dispose();
  }
}

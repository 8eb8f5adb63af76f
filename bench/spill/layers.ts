// A stack of square bf16 layers on cuBLAS.
import type { Device, DeviceBuffer, MemoryPool, SpillableBuffer, Stream } from "../../mod.ts";
import { seededRandom } from "../../src/util/random.ts";

export const LAYERS = 128;
export const WIDTH = 8192;
export const LAYER_BYTES = 2 * WIDTH * WIDTH;

const CUDA_R_16BF = 14;
const CUBLAS_COMPUTE_32F = 68;
/** Its address, type and leading dimension. */
const MATRIX = ["pointer", "i32", "i32"] as const;
const CUBLAS = {
  cublasCreate_v2: { parameters: ["buffer"], result: "i32" },
  cublasSetStream_v2: { parameters: ["pointer", "pointer"], result: "i32" },
  cublasGemmEx: {
    parameters: [
      "pointer",
      "i32",
      "i32",
      "i32",
      "i32",
      "i32",
      "buffer",
      ...MATRIX,
      ...MATRIX,
      "buffer",
      ...MATRIX,
      "i32",
      "i32",
    ],
    result: "i32",
  },
} as const;
const [ZERO, ONE, SMALL] = [0, 1, 1e-9].map((value) => Float32Array.of(value));

/** Each layer's weights begin this many numbers further into the noise than the last's. */
export const LAYER_STEP = 4099;

/** Random bf16 numbers, of a size that keeps the activations steady. A GPU's speed depends on its data, so the peers get them too. */
export function noise(): Uint16Array<ArrayBuffer> {
  const random = seededRandom(1);
  const floats = new Float32Array(2 ** 20 + 7).map(() => (random(2001) / 1000 - 1) * Math.sqrt(3 / WIDTH));
  return Uint16Array.from(new Uint32Array(floats.buffer), (bits) => bits >>> 16);
}

export type Weights = DeviceBuffer | SpillableBuffer;

function check(status: number): void {
  if (status !== 0) throw new Error(`cuBLAS returned ${status}`);
}

export class Layers {
  readonly stream: Stream;
  readonly #cublas: Deno.DynamicLibrary<typeof CUBLAS>["symbols"];
  readonly #handle: Deno.PointerValue;
  /** The noise, again and again. Every layer and input is a part of this. */
  readonly #noise: DeviceBuffer;

  constructor(device: Device, pool: MemoryPool, library: string) {
    const out = new BigUint64Array(1);
    const halves = noise();
    this.stream = device.createStream();
    this.#noise = pool.allocate(129 * halves.byteLength, this.stream);
    for (let offset = 0; offset < this.#noise.byteLength; offset += halves.byteLength) {
      this.#noise.write(halves, { offset });
    }
    this.#cublas = Deno.dlopen(library, CUBLAS).symbols;
    check(this.#cublas.cublasCreate_v2(out));
    this.#handle = Deno.UnsafePointer.create(out[0]);
    check(this.#cublas.cublasSetStream_v2(this.#handle, this.stream.pointer));
  }

  load(allocate: (bytes: number, stream: Stream) => Weights): Weights[] {
    return Array.from({ length: LAYERS }, (_, layer) => {
      const weights = allocate(LAYER_BYTES, this.stream);
      weights.copyFrom(this.#noise, { sourceOffset: 2 * LAYER_STEP * layer, byteLength: LAYER_BYTES });
      return weights;
    });
  }

  /** Takes a batch through some layers, and with `update` adds to each one's weights. Returns the output's first words. */
  run(pool: MemoryPool, steps: readonly { weights: Weights; update?: boolean }[], batch: number): Uint32Array {
    const { stream } = this;
    const matrix = ({ pointer }: DeviceBuffer) => [pointer, CUDA_R_16BF, WIDTH] as const;
    const gemm = this.#cublas.cublasGemmEx;
    let x = pool.allocate(2 * WIDTH * batch, stream);
    x.copyFrom(this.#noise, { byteLength: x.byteLength });
    for (const { weights, update } of steps) {
      const y = pool.allocate(x.byteLength, stream);
      const w = "hold" in weights ? weights.hold({ stream, readOnly: !update }) : weights;
      check(
        gemm(
          this.#handle,
          1,
          0,
          WIDTH,
          batch,
          WIDTH,
          ONE,
          ...matrix(w),
          ...matrix(x),
          ZERO,
          ...matrix(y),
          CUBLAS_COMPUTE_32F,
          -1,
        ),
      );
      if (update) {
        check(
          gemm(
            this.#handle,
            0,
            1,
            WIDTH,
            WIDTH,
            batch,
            SMALL,
            ...matrix(x),
            ...matrix(y),
            ONE,
            ...matrix(w),
            CUBLAS_COMPUTE_32F,
            -1,
          ),
        );
      }
      if (w !== weights) w.free();
      x.free();
      x = y;
    }
    using output = x;
    return output.read(new Uint32Array(1024));
  }
}

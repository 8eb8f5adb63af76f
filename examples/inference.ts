// A three-layer network on cuBLAS, serving batches of varying size from the pool. Needs a GPU.
// Run it with: deno run --allow-ffi examples/inference.ts [path of libcublas]
import { type Device, type DeviceBuffer, MemoryPool, openDevice } from "@gpupool/cuda";

const MATRIX = ["pointer", "i32"] as const;
const CUBLAS = {
  cublasCreate_v2: { parameters: ["buffer"], result: "i32" },
  cublasDestroy_v2: { parameters: ["pointer"], result: "i32" },
  cublasSetStream_v2: { parameters: ["pointer", "pointer"], result: "i32" },
  cublasSgemm_v2: {
    parameters: ["pointer", "i32", "i32", "i32", "i32", "i32", "buffer", ...MATRIX, ...MATRIX, "buffer", ...MATRIX],
    result: "i32",
  },
} as const;
const ONE = Float32Array.of(1);
const ZERO = Float32Array.of(0);

/** A layer's weights, as `outputs` values for each input in turn. */
export interface Layer {
  readonly inputs: number;
  readonly outputs: number;
  readonly weights: Float32Array;
}

export interface Model extends Disposable {
  /** Takes the samples one after another, and returns their outputs likewise. */
  infer(batch: Float32Array): Float32Array;
}

function check(status: number): void {
  if (status !== 0) throw new Error(`cuBLAS returned ${status}`);
}

export function loadModel(device: Device, pool: MemoryPool, layers: Layer[], library: string): Model {
  const cublas = Deno.dlopen(library, CUBLAS).symbols;
  const out = new BigUint64Array(1);
  const stream = device.createStream();
  check(cublas.cublasCreate_v2(out));
  const handle = Deno.UnsafePointer.create(out[0]);
  // cuBLAS must run on the stream that the buffers are allocated on, since the pool reuses them in its order.
  check(cublas.cublasSetStream_v2(handle, stream.pointer));

  const lasting = pool.scope();
  const weights = layers.map((layer) => {
    const buffer = lasting.allocate(layer.weights.byteLength, stream);
    buffer.label = "weights";
    buffer.write(layer.weights);
    return buffer;
  });

  return {
    infer(batch: Float32Array): Float32Array {
      using scope = pool.scope();
      const rows = batch.length / layers[0].inputs;
      let x: DeviceBuffer = scope.allocate(batch.byteLength, stream);
      x.write(batch);
      layers.forEach(({ inputs: k, outputs: m }, i) => {
        const y = scope.allocate(4 * m * rows, stream);
        check(
          cublas.cublasSgemm_v2(handle, 0, 0, m, rows, k, ONE, weights[i].pointer, m, x.pointer, k, ZERO, y.pointer, m),
        );
        // Safe while the product is still queued: whatever gets this memory next runs after it.
        x.free();
        x = y;
      });
      return x.read(new Float32Array(x.byteLength / 4));
    },
    [Symbol.dispose](): void {
      check(cublas.cublasDestroy_v2(handle));
      lasting.close();
      stream.close();
    },
  };
}

/** Small whole numbers, so that every sum is exact in any order. */
export function exampleLayers(widths: number[]): Layer[] {
  return widths.slice(1).map((outputs, i) => ({
    inputs: widths[i],
    outputs,
    weights: Float32Array.from({ length: widths[i] * outputs }, (_, n) => n * n % 7 % 3 - 1),
  }));
}

if (import.meta.main) {
  using device = openDevice();
  using pool = new MemoryPool(device);
  using model = loadModel(device, pool, exampleLayers([512, 2048, 2048, 10]), Deno.args[0] ?? "libcublas.so.13");
  for (let request = 0; request < 1000; request++) {
    model.infer(new Float32Array(512 * (1 + request * 37 % 256)).fill(1));
  }
  console.log(pool.summary());
}

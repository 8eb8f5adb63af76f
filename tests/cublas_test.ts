import assert from "node:assert/strict";
import { MemoryPool, openDevice } from "../mod.ts";
import { DEVICE_BACKENDS, NO_GPU, testUnless } from "./support/contract.ts";
import { findCublas } from "./support/toolkits.ts";

const path = NO_GPU ? undefined : findCublas();

testUnless(NO_GPU || (!path && "no cuBLAS"), "cuBLAS multiplies matrices in pool buffers", () => {
  const matrix = ["pointer", "i32"];
  const { symbols: cublas } = Deno.dlopen(path, {
    cublasCreate_v2: { parameters: ["buffer"], result: "i32" },
    cublasDestroy_v2: { parameters: ["pointer"], result: "i32" },
    cublasSgemm_v2: {
      parameters: ["pointer", "i32", "i32", "i32", "i32", "i32", "buffer", ...matrix, ...matrix, "buffer", ...matrix],
      result: "i32",
    },
  });
  using device = openDevice();
  const out = new BigUint64Array(1);
  assert.equal(cublas.cublasCreate_v2(out), 0);
  const handle = Deno.UnsafePointer.create(out[0]), [m, n, k] = [67, 45, 129];
  // Small whole numbers, so that the sums are exact in any order.
  const a = Float32Array.from({ length: m * k }, (_, i) => i % 7 - 3),
    b = Float32Array.from({ length: k * n }, (_, i) => i % 5);
  const expected = new Float32Array(m * n);
  for (let i = 0; i < m * n; i++) {
    for (let j = 0; j < k; j++) expected[i] += a[i % m + j * m] * b[j + Math.floor(i / m) * k];
  }

  for (const backend of DEVICE_BACKENDS) {
    using pool = new MemoryPool(device, { backend });
    const [x, y, z] = [a, b, expected].map((data) => pool.allocate(data.byteLength));
    x.write(a);
    y.write(b);
    const [one, zero] = [Float32Array.of(1), Float32Array.of(0)];
    assert.equal(cublas.cublasSgemm_v2(handle, 0, 0, m, n, k, one, x.pointer, m, y.pointer, k, zero, z.pointer, m), 0);
    assert.deepEqual(z.read(new Float32Array(m * n)), expected);
  }
  assert.equal(cublas.cublasDestroy_v2(handle), 0);
});

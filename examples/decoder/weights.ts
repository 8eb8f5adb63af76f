// The weights on the GPU, from an array or from a safetensors file. The stages are spillable: those that do not fit
// under the limit wait on the host, and nothing else has to know.
import type { DeviceBuffer, MemoryPool, ProgressOptions, Stream } from "@gpupool/cuda";
import { loadSafetensors, saveSafetensors, type Tensor } from "@gpupool/cuda/safetensors";
import { STAGE_BYTES, WEIGHT_BYTES } from "./model.ts";

export interface Weights extends Disposable {
  /** All but the stages. `cutTensors` finds the matrices in it. */
  readonly base: DeviceBuffer;
  readonly stages: readonly DeviceBuffer[];
}

function finish(base: DeviceBuffer, stages: DeviceBuffer[], owned: DisposableStack): Weights {
  for (const buffer of [base, ...stages]) buffer.label = "weights";
  return { base, stages, [Symbol.dispose]: () => owned.dispose() };
}

export function uploadWeights(pool: MemoryPool, stream: Stream, bytes: Int8Array): Weights {
  using owned = new DisposableStack();
  const base = owned.use(pool.allocate(WEIGHT_BYTES, stream));
  base.write(bytes.subarray(0, WEIGHT_BYTES));
  const stages: DeviceBuffer[] = [];
  for (let at = WEIGHT_BYTES; at < bytes.length; at += STAGE_BYTES) {
    stages.push(owned.use(pool.allocateSpillable(STAGE_BYTES, stream)));
    stages.at(-1)!.write(bytes.subarray(at, at + STAGE_BYTES));
  }
  return finish(base, stages, owned.move());
}

export async function loadWeights(
  pool: MemoryPool,
  stream: Stream,
  path: string,
  onProgress?: ProgressOptions["onProgress"],
): Promise<Weights> {
  using owned = new DisposableStack();
  function find(tensors: ReadonlyMap<string, Tensor>, name: string, bytes: number): DeviceBuffer {
    const { buffer, dtype } = tensors.get(name) ?? {};
    if (dtype === "I8" && buffer?.byteLength === bytes) return buffer;
    throw new TypeError(`${JSON.stringify(path)} is not this model: it has no tensor "${name}" of ${bytes} I8 weights`);
  }
  const first = owned.use(await loadSafetensors(pool, path, { stream, onProgress, filter: (name) => name === "base" }));
  const base = find(first, "base", WEIGHT_BYTES);
  const filter = (name: string) => name.startsWith("stages.");
  const rest = owned.use(await loadSafetensors(pool, path, { stream, onProgress, filter, spillable: true }));
  const stages = Array.from({ length: rest.size }, (_, i) => find(rest, `stages.${i}`, STAGE_BYTES));
  return finish(base, stages, owned.move());
}

export function saveWeights(
  { base, stages }: Weights,
  path: string,
  onProgress?: ProgressOptions["onProgress"],
): Promise<void> {
  const tensor = (buffer: DeviceBuffer): Tensor => ({ buffer, dtype: "I8", shape: [buffer.byteLength] });
  const named = stages.map((stage, i) => [`stages.${i}`, tensor(stage)] as const);
  return saveSafetensors(path, [["base", tensor(base)], ...named], { onProgress });
}

import type { Stream } from "../../device/api.ts";
import { UNIT } from "../../heap/block.ts";
import type { Tensor } from "../../interop/tensor.ts";
import type { SpillableBuffer } from "../../pool/api.ts";
import type { PoolCore } from "../../pool/core.ts";
import { coreOf, MemoryPool } from "../../pool/pool.ts";
import type { DeviceBuffer, ProgressOptions } from "../../storage/api.ts";
import { PoolBuffer } from "../../storage/buffer.ts";
import { checkPath } from "../../storage/files/file.ts";
import { checkProgressOptions } from "../../storage/files/transfer.ts";
import { upload } from "../../storage/files/upload.ts";
import { checkBoolean, checkFunction, checkOptions, show } from "../../util/check.ts";
import { cleanUpEach } from "../../util/each.ts";
import { roundUp } from "../../util/size.ts";
import type { Entry } from "./header.ts";
import { openModel } from "./model_files.ts";
import { Placement } from "./placement.ts";

/** Options for {@linkcode loadSafetensors}. */
export interface LoadOptions extends ProgressOptions {
  /** Chooses the tensors to load, by name. Default: all. */
  filter?(name: string): boolean;
  /** Makes the buffers spillable, so that the model may be larger than the limit or the GPU. Default false. */
  spillable?: boolean;
  /** The buffers' stream. Default: the device's default stream. */
  stream?: Stream;
}

/** A model's tensors by name. Disposing of it frees their buffers; `retain()` keeps one for longer. */
export interface Tensors<B extends DeviceBuffer = DeviceBuffer> extends ReadonlyMap<string, Tensor<B>>, Disposable {
  /** The text that was saved with them. */
  readonly metadata: Readonly<Record<string, string>>;
}

class LoadedTensors extends Map<string, Tensor> implements Tensors {
  metadata: Record<string, string> = {};

  [Symbol.dispose](): void {
    cleanUpEach(this.values(), ({ buffer }) => buffer[Symbol.dispose]());
  }
}

/** A model that could never fit is refused before any of it is read. */
function checkCouldFit(core: PoolCore, entries: readonly Entry[]): void {
  const bytes = entries.reduce((sum, { begin, end }) => sum + roundUp(end - begin, UNIT), 0);
  if (bytes <= core.memory.capacity) return;
  const error = core.explain(bytes);
  error.message += "\nThat is the whole model. With { spillable: true }, what does not fit waits on the host.";
  throw error;
}

/**
 * Loads a model onto the GPU. Needs `--allow-read`. Every file is checked before anything is allocated, and after a
 * failure no buffer is left. Each buffer is aligned to 256 bytes, and labelled with its tensor's name.
 *
 * @param path A safetensors file, an index of shards, or a folder with one of those.
 * @throws {Deno.errors.InvalidData} If a file is damaged, cut off or of another format.
 */
export function loadSafetensors(
  pool: MemoryPool,
  path: string | URL,
  options: LoadOptions & { spillable: true },
): Promise<Tensors<SpillableBuffer>>;
/** Loads a model into ordinary buffers. */
export function loadSafetensors(pool: MemoryPool, path: string | URL, options?: LoadOptions): Promise<Tensors>;
export async function loadSafetensors(
  pool: MemoryPool,
  path: string | URL,
  options: LoadOptions = {},
): Promise<Tensors> {
  if (!(pool instanceof MemoryPool)) throw new TypeError(`loadSafetensors() takes a MemoryPool, not ${show(pool)}`);
  checkOptions("loadSafetensors()", options, ["filter", "spillable", "stream", "signal", "onProgress"]);
  const { filter = () => true, spillable = false, signal, onProgress } = options;
  const core = coreOf(pool);
  core.checkOpen();
  core.device.context.checkNotCapturing("load a model");
  const stream = core.device.streams.resolve(options.stream);
  checkFunction("filter", filter);
  checkBoolean("spillable", spillable);
  checkProgressOptions(options);

  using _transfer = core.beginTransfer();
  const shards = await openModel(checkPath(path), filter);
  const entries = shards.flatMap((shard) => shard.entries);
  core.checkOpen();
  if (!spillable) checkCouldFit(core, entries);
  using placement = new Placement(core, entries, { spillable, stream, caller: loadSafetensors });
  const files = shards.map(({ source, dataStart, entries }) => ({
    source,
    extents: entries.map((entry) => ({
      fileOffset: dataStart + entry.begin,
      bytes: entry.end - entry.begin,
      view: () => PoolBuffer.viewOf(placement.bufferOf(entry)),
    })),
  }));
  await upload(core.fileSlots, files, { signal, onProgress });
  signal?.throwIfAborted();

  const tensors = new LoadedTensors(
    entries.map((entry) => [entry.name, { buffer: placement.bufferOf(entry), dtype: entry.dtype, shape: entry.shape }]),
  );
  tensors.metadata = Object.fromEntries(shards.flatMap(({ metadata }) => Object.entries(metadata)));
  placement.finish();
  return tensors;
}

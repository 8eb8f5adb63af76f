// NCCL through FFI. The communicator is the non-blocking kind, so that no call can hang on a rank that has died.
import type { Device, DeviceBuffer } from "../../mod.ts";
import type { Place } from "./launch.ts";
import { ID_BYTES, type Rendezvous } from "./rendezvous.ts";

const UNIQUE_ID = { struct: Array<"u64">(ID_BYTES / 8).fill("u64") } as const;

export const NCCL_SYMBOLS = {
  ncclGetErrorString: { parameters: ["i32"], result: "pointer" },
  ncclGetUniqueId: { parameters: ["buffer"], result: "i32" },
  // &communicator, ranks, id, rank, configuration
  ncclCommInitRankConfig: { parameters: ["buffer", "i32", UNIQUE_ID, "i32", "buffer"], result: "i32" },
  ncclCommGetAsyncError: { parameters: ["u64", "buffer"], result: "i32" },
  // from, to, count, type, operation, communicator, stream
  ncclAllReduce: { parameters: ["pointer", "pointer", "u64", "i32", "i32", "u64", "pointer"], result: "i32" },
  ncclCommFinalize: { parameters: ["u64"], result: "i32" },
  ncclCommDestroy: { parameters: ["u64"], result: "i32" },
  ncclCommAbort: { parameters: ["u64"], result: "i32" },
} as const;

export const NCCL = { ncclSuccess: 0, ncclInProgress: 7, ncclFloat32: 7, ncclSum: 0, NCCL_API_MAGIC: 0xcafebeef };
/** The first `ncclConfig_t`, which later versions still take: its size in two words, a mark, a version, `blocking`. */
const NON_BLOCKING = Uint32Array.of(24, 0, NCCL.NCCL_API_MAGIC, 21400, 0, 2 ** 31);
/** How often a wait for the GPU looks whether it is in vain. */
const WATCH_MS = 20;

let library: Deno.DynamicLibrary<typeof NCCL_SYMBOLS> | undefined;

function nccl(): Deno.DynamicLibrary<typeof NCCL_SYMBOLS>["symbols"] {
  try {
    return (library ??= Deno.dlopen(Deno.env.get("NCCL_LIBRARY") ?? "libnccl.so.2", NCCL_SYMBOLS)).symbols;
  } catch (error) {
    throw new Error(`Cannot load NCCL 2.14 or later; give its path in NCCL_LIBRARY. ${(error as Error).message}`);
  }
}

function check(call: string, status: number): number {
  if (status === NCCL.ncclSuccess || status === NCCL.ncclInProgress) return status;
  const meaning = Deno.UnsafePointerView.getCString(nccl().ncclGetErrorString(status)!);
  throw new Error(`${call} failed: ${meaning}. NCCL_DEBUG=WARN says more.`);
}

export function newUniqueId(): Uint8Array<ArrayBuffer> {
  const id = new Uint8Array(ID_BYTES);
  check("ncclGetUniqueId", nccl().ncclGetUniqueId(id));
  return id;
}

/** NCCL refuses two ranks on one GPU, unless it takes them for two machines. This is only for trying things out. */
export function shareOneGpu(rank: number): void {
  const settings = { NCCL_HOSTID: `rank-${rank}`, NCCL_SOCKET_IFNAME: "lo", NCCL_IB_DISABLE: "1" };
  for (const [name, value] of Object.entries(settings)) Deno.env.set(name, value);
}

/** NCCL works on the thread's current GPU, and gpupool leaves that as it finds it. */
function makeCurrent({ ordinal }: Device): void {
  const { symbols: cuda } = Deno.dlopen("libcuda.so.1", {
    cuDeviceGet: { parameters: ["buffer", "i32"], result: "i32" },
    cuDevicePrimaryCtxRetain: { parameters: ["buffer", "i32"], result: "i32" },
    cuCtxSetCurrent: { parameters: ["u64"], result: "i32" },
  });
  const gpu = new Int32Array(1);
  const context = new BigUint64Array(1);
  const status = cuda.cuDeviceGet(gpu, ordinal) || cuda.cuDevicePrimaryCtxRetain(context, gpu[0]) ||
    cuda.cuCtxSetCurrent(context[0]);
  if (status !== 0) throw new Error(`Cannot make GPU ${ordinal} current: CUDA error ${status}`);
}

export class Communicator implements Disposable {
  readonly #rendezvous: Rendezvous;
  /** 0n once it is gone. */
  #handle: bigint;

  private constructor(handle: bigint, rendezvous: Rendezvous) {
    this.#handle = handle;
    this.#rendezvous = rendezvous;
  }

  static async join(device: Device, { rank, worldSize }: Place, rendezvous: Rendezvous): Promise<Communicator> {
    const handle = new BigUint64Array(1);
    makeCurrent(device);
    check(
      "ncclCommInitRankConfig",
      nccl().ncclCommInitRankConfig(handle, worldSize, rendezvous.id, rank, NON_BLOCKING),
    );
    using onFailure = new DisposableStack();
    const communicator = onFailure.use(new Communicator(handle[0], rendezvous));
    await communicator.#settled();
    onFailure.move();
    return communicator;
  }

  /** Throws if a rank has died or NCCL has failed. */
  #status(): number {
    if (this.#rendezvous.failure !== undefined) throw this.#rendezvous.failure;
    const status = new Int32Array(1);
    check("ncclCommGetAsyncError", nccl().ncclCommGetAsyncError(this.#handle, status));
    return check("NCCL", status[0]);
  }

  async #settled(): Promise<void> {
    while (this.#status() === NCCL.ncclInProgress) await new Promise((resolve) => setImmediate(resolve));
  }

  /**
   * Resolves once the sum of every rank's floats is queued on the buffer's own stream. So the pool needs no telling: the
   * buffer may be freed as soon as this has resolved.
   */
  async allReduce({ pointer, byteLength, stream }: DeviceBuffer): Promise<void> {
    const count = BigInt(byteLength / 4);
    const { ncclFloat32, ncclSum } = NCCL;
    check(
      "ncclAllReduce",
      nccl().ncclAllReduce(pointer, pointer, count, ncclFloat32, ncclSum, this.#handle, stream.pointer),
    );
    await this.#settled();
  }

  /** For GPU work that comes after an all-reduce, and would wait for ever for a rank that has died. */
  unlessFailed<T>(work: Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      const watch = setInterval(() => {
        try {
          this.#status();
        } catch (error) {
          clearInterval(watch);
          reject(error);
        }
      }, WATCH_MS);
      work.finally(() => clearInterval(watch)).then(resolve, reject);
    });
  }

  async finish(): Promise<void> {
    check("ncclCommFinalize", nccl().ncclCommFinalize(this.#handle));
    await this.#settled();
    const handle = this.#handle;
    this.#handle = 0n;
    check("ncclCommDestroy", nccl().ncclCommDestroy(handle));
  }

  /** Unless it has finished, stops NCCL's kernels, so that the stream can drain. */
  [Symbol.dispose](): void {
    if (this.#handle !== 0n) nccl().ncclCommAbort(this.#handle);
    this.#handle = 0n;
  }
}

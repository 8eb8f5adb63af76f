import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import type { Handle } from "../device/driver.ts";
import { GiB } from "../util/size.ts";
import type { Gpu } from "./gpu.ts";
import { Handles, type Machine } from "./machine.ts";
import type { Mapping } from "./memory.ts";
import { Store } from "./store.ts";

interface Pool {
  readonly gpu: Gpu;
  live: number;
  /** Freed in stream order, but the stream has not got there yet. */
  freeing: number;
  reserved: number;
}

type Owner = "device" | "host" | Pool;

const HOST_MEMORY = 64 * GiB;

/** The simulated `cudaMalloc`, `cudaHostAlloc` and memory pools. A pool here never fragments, unlike CUDA's. */
export class Allocator {
  readonly pools = new Handles<Pool>("memory pool");
  readonly #machine: Machine;
  readonly #live = new Map<number, { mapping: Mapping; owner: Owner }>();
  #pinned = 0;

  constructor(machine: Machine) {
    this.#machine = machine;
  }

  #map(bytes: number, owner: Owner): Mapping {
    const { space } = this.#machine;
    const ordinal = owner === "host" ? undefined : this.#machine.gpu().ordinal;
    const accessible = typeof owner === "string";
    const mapping = { base: space.reserve(bytes), bytes, store: new Store(), ordinal, accessible };
    space.add(mapping);
    this.#live.set(mapping.base, { mapping, owner });
    return mapping;
  }

  #take(address: number, kind: "device" | "host" | "pool"): { mapping: Mapping; owner: Owner } {
    const found = this.#live.get(address);
    if (found === undefined || (typeof found.owner === "string" ? found.owner : "pool") !== kind) {
      throw new CudaError(C.cudaErrorInvalidValue, `0x${address.toString(16)} is not a live ${kind} allocation`);
    }
    const { ordinal } = found.mapping;
    if (ordinal !== undefined) this.#machine.checkCurrent(this.#machine.gpus[ordinal], "allocation");
    this.#live.delete(address);
    return found;
  }

  malloc(bytes: number): number {
    this.#machine.gpu().charge(bytes);
    return this.#map(bytes, "device").base;
  }

  /** This and `hostFree` wait for the whole GPU. They spoil no capture, since the thread's mode is relaxed. */
  free(address: number): void {
    this.#machine.waitForAll();
    const { mapping } = this.#take(address, "device");
    this.#machine.space.remove(mapping);
    this.#machine.gpu().used -= mapping.bytes;
  }

  hostAlloc(bytes: number): number {
    this.#machine.gpu();
    if (this.#pinned + bytes > HOST_MEMORY) throw new CudaError(C.cudaErrorMemoryAllocation, "Out of pinned memory");
    this.#pinned += bytes;
    return this.#map(bytes, "host").base;
  }

  hostFree(address: number): void {
    this.#machine.waitForAll();
    const { mapping } = this.#take(address, "host");
    this.#machine.space.remove(mapping);
    this.#pinned -= mapping.bytes;
  }

  createPool(ordinal: number): Handle {
    this.#machine.checkCurrent(this.#machine.gpus[ordinal], "memory pool");
    if (this.#machine.gpu().lacks.has("pools")) throw new CudaError(C.cudaErrorNotSupported, "It has no memory pools");
    return this.pools.add({ gpu: this.#machine.gpu(), live: 0, freeing: 0, reserved: 0 });
  }

  mallocAsync(handle: Handle, bytes: number, stream: Handle): number {
    const pool = this.pools.get(handle);
    const queue = this.#machine.uncaptured(stream, "Allocating from a pool");
    this.#machine.checkCurrent(pool.gpu, "memory pool");
    const growth = Math.max(0, pool.live + bytes - pool.reserved);
    const { gpu } = pool;
    const gathered = Math.min(growth, gpu.total - gpu.used, gpu.poolCap - pool.reserved);
    // Like CUDA's, the pool gathers what it can before it finds out that it must fail, and keeps that.
    gpu.charge(gathered);
    pool.reserved += gathered;
    if (gathered < growth) throw new CudaError(C.cudaErrorMemoryAllocation, "Out of simulated memory");
    pool.live += bytes;
    const mapping = this.#map(bytes, pool);
    this.#machine.push(queue, { instant: true, run: () => mapping.accessible = true });
    return mapping.base;
  }

  freeAsync(address: number, stream: Handle): void {
    const queue = this.#machine.uncaptured(stream, "Freeing to a pool");
    const { mapping, owner } = this.#take(address, "pool");
    const pool = owner as Pool;
    pool.live -= mapping.bytes;
    pool.freeing += mapping.bytes;
    this.#machine.push(queue, {
      instant: true,
      run: () => {
        pool.freeing -= mapping.bytes;
        this.#machine.space.remove(mapping);
      },
    });
  }

  trimPool(handle: Handle): void {
    const pool = this.pools.get(handle);
    const keep = Math.min(pool.reserved, pool.live + pool.freeing);
    this.#machine.checkCurrent(pool.gpu, "memory pool");
    pool.gpu.used -= pool.reserved - keep;
    pool.reserved = keep;
  }

  destroyPool(handle: Handle): void {
    this.trimPool(handle);
    this.pools.remove(handle);
  }
}

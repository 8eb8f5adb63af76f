// Buffers over memory that is not a pool's: another library's, or another owner's shared buffer. They belong to a pool
// of the device's own, which gives them streams, graphs and transfers, and never has memory to allocate.
import { checkInteger, checkOptions, explainIfPosted, isPointer, show } from "../util/check.ts";
import type { Resource } from "../device/context.ts";
import type { GpuDevice } from "../device/device.ts";
import { NONE } from "../heap/block.ts";
import type { Claim } from "../device/sharing/exchange.ts";
import { parseToken } from "../device/sharing/token.ts";
import { allocateInArena } from "./allocator/dedicated.ts";
import { Assembly, type PoolKind } from "./assembly.ts";
import { PoolBuffer } from "./buffer/buffer.ts";
import { ImportedLifetime, WrappedLifetime } from "./buffer/foreign.ts";
import type { Lifetime } from "./buffer/lifetime.ts";
import type { Lane } from "./cache/lane.ts";
import { deviceMemory } from "./kinds.ts";
import type { DeviceBuffer, WrapOptions } from "./types.ts";

/** How often freed imports are looked at, until the work that uses them has finished and they can be unmapped. */
const COLLECT_MS = 10;

function addressIn(pointer: unknown): number {
  if (pointer === null) return 0;
  const value = isPointer(pointer) ? Deno.UnsafePointer.value(pointer) : pointer;
  if (typeof value === "number" || typeof value === "bigint") return checkInteger("The address to wrap", Number(value));
  throw new TypeError(
    `wrapMemory() takes a Deno.PointerValue or an address, not ${show(pointer)}${explainIfPosted(pointer)}`,
  );
}

export class ForeignMemory implements Resource {
  readonly #device: GpuDevice;
  readonly #parts: Assembly;
  #liveImports = 0;
  #collector: ReturnType<typeof setTimeout> | undefined;

  constructor(device: GpuDevice) {
    const settings = { backend: "malloc", limit: Infinity, initialSize: 0 } as const;
    this.#device = device;
    this.#parts = new Assembly(device, settings, (owner) => deviceMemory(device, owner));
    device.context.resources.add(this);
  }

  wrap(pointer: unknown, byteLength: number, options: WrapOptions): DeviceBuffer {
    checkOptions("wrapMemory()", options, ["stream"]);
    const address = addressIn(pointer);
    const bytes = checkInteger("byteLength", byteLength);
    const lane = this.#laneFor(options);
    if (bytes > 0) this.#checkOnDevice(address, bytes);
    return this.#handleFor(new WrappedLifetime(this.#parts.owner, lane, bytes === 0 ? 0 : address, bytes));
  }

  /** A kernel that is given a bad address ends the GPU's use for the whole process, so both ends are looked up. */
  #checkOnDevice(address: number, bytes: number): void {
    const { context } = this.#device;
    const what = `Cannot wrap ${bytes} bytes at 0x${address.toString(16)}`;
    const [first, last] = [address, address + bytes - 1].map((at) => context.call((driver) => driver.locate(at)));
    if (first === undefined) throw new TypeError(`${what}: CUDA knows no memory there`);
    if (first === "host") throw new TypeError(`${what}: that is host memory`);
    if (first !== context.ordinal) {
      throw new TypeError(`${what}: that is on GPU ${first}, not on GPU ${context.ordinal}`);
    }
    if (last !== first) throw new RangeError(`${what}: the memory there ends sooner`);
  }

  async open(text: unknown, options: WrapOptions): Promise<DeviceBuffer> {
    checkOptions("openShared()", options, ["stream"]);
    const { context, context: { driver } } = this.#device;
    const token = parseToken("memory", text);
    this.#laneFor(options);
    context.prepareToOpen(token);
    const claim = await driver.exchange.claim(token);
    try {
      return this.#import(claim, options);
    } finally {
      driver.closeDescriptor(claim.descriptor);
    }
  }

  #import({ terms, descriptor }: Claim, options: WrapOptions): DeviceBuffer {
    const parts = this.#parts;
    const { context } = this.#device;
    const lane = this.#laneFor(options);
    context.checkSameGpu(terms.gpu);
    const create = () => context.call((driver) => driver.importPage(descriptor));
    const source = { create, imported: true, readOnly: terms.readOnly };
    const block = allocateInArena(parts, lane, terms.pageBytes, terms.pageBytes, source);
    const lifetime = new ImportedLifetime(parts.owner, lane, block, terms);
    this.#liveImports++;
    lifetime.onEnd = () => {
      this.#liveImports--;
      this.#collectSoon();
    };
    return this.#handleFor(lifetime);
  }

  #laneFor({ stream }: WrapOptions): Lane<PoolKind> {
    return this.#parts.laneFor(this.#device.streams.check(stream ?? this.#device.defaultStream));
  }

  #handleFor(lifetime: Lifetime): PoolBuffer {
    const handle = new PoolBuffer(this.#parts.laneFor(lifetime.lane.stream), NONE, lifetime.bytes);
    PoolBuffer.attach(handle, lifetime);
    return handle;
  }

  /** Unmaps the freed imports that no work is using. A pool does that at its next miss, but this one has none. */
  collect(): void {
    const { cache, arenas, closed } = this.#parts;
    if (closed) return;
    cache.pending.poll();
    arenas.collect({ patience: Infinity, closing: true });
    if (arenas.all.size > this.#liveImports) this.#collectSoon();
  }

  #collectSoon(): void {
    if (this.#collector !== undefined || this.#parts.closed) return;
    this.#collector = setTimeout(() => {
      this.#collector = undefined;
      try {
        this.collect();
      } catch {
        // There is no caller to tell. The program's next call meets the same fault, and closing finishes the job.
      }
    }, COLLECT_MS);
    Deno.unrefTimer(this.#collector);
  }

  close(): void {
    clearTimeout(this.#collector);
    this.#parts.close();
    this.#device.context.resources.delete(this);
  }
}

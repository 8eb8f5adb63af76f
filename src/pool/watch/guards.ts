import type { GpuStream } from "../../device/stream.ts";
import { type Block, UNIT } from "../../heap/block.ts";
import { formatSize, MiB } from "../../size.ts";
import type { DebugReport } from "../api.ts";
import type { PoolCore } from "../core.ts";
import { sizeClassOf } from "../shelf.ts";
import type { Users } from "../users.ts";
import { formatStack } from "./stack.ts";
import type { Tenant } from "./tenant.ts";

/** Before a buffer. The guard after it is this and the padding. */
export const GUARD_BYTES = UNIT;
const GUARD = 0xfd;
/** Reads as NaN in every floating-point type, so a read after free shows too. */
const POISON = 0xff;
const QUARANTINE_BYTES = 64 * MiB;
const QUARANTINE_BLOCKS = 1024;
const CHUNK = 16 * MiB;

function describe({ label, bytes }: Tenant): string {
  return `${label ? `buffer ${JSON.stringify(label)}` : "a buffer"} of ${bytes} bytes`;
}

/** The `debug` mode: guard bytes around live buffers, poison in freed ones, and reports of those never freed. */
export class Guards {
  readonly #core: PoolCore;
  readonly #onReport: ((report: DebugReport) => void) | undefined;
  /** Live blocks whose guards are written. Those allocated during a capture have none. */
  readonly #guarded = new Set<Block>();
  /** Freed blocks, poisoned and kept from reuse for a while, oldest first. */
  readonly quarantine = new Set<Block>();
  #quarantinedBytes = 0;
  #poisoned: Block | undefined;
  #reports: DebugReport[] = [];
  #leaks: string[] = [];
  #collected: Tenant[] = [];
  readonly #registry = new FinalizationRegistry<Tenant>((tenant) => {
    if (tenant.freed || this.#core.closed) return;
    // One collection finds many, which are reported together.
    if (this.#collected.push(tenant) === 1) {
      queueMicrotask(() => {
        this.#addLeaks(this.#collected.splice(0), "collected");
        this.#deliverLeaks();
      });
    }
  });

  constructor(core: PoolCore, onReport?: (report: DebugReport) => void) {
    this.#core = core;
    this.#onReport = onReport;
  }

  get quarantinedBytes(): number {
    return this.#quarantinedBytes;
  }

  #tenant(block: Block): Tenant {
    return this.#core.recorder.tenants.get(block)!;
  }

  /** Writes a new buffer's guards, and watches for its being dropped. */
  arm(buffer: WeakKey, block: Block, stream: GpuStream): void {
    const tenant = this.#tenant(block), end = GUARD_BYTES + tenant.bytes;
    this.#registry.register(buffer, tenant);
    if (stream.context.capture !== undefined) return;
    stream.context.call((driver) => {
      driver.fill(block.address, GUARD, GUARD_BYTES, stream.handle);
      driver.fill(block.address + end, GUARD, block.bytes - end, stream.handle);
    });
    this.#guarded.add(block);
  }

  /** The offset of the first byte that is not `expected`, or -1. The work that matters must have finished. */
  #firstChange(address: number, bytes: number, expected: number): number {
    const chunk = new Uint8Array(Math.min(bytes, CHUNK)), { context, device } = this.#core;
    for (let done = 0; done < bytes; done += CHUNK) {
      const part = chunk.subarray(0, bytes - done);
      context.call((driver) => driver.download(part, address + done, device.defaultStream.handle));
      for (let i = 0; i < part.length; i++) if (part[i] !== expected) return done + i;
    }
    return -1;
  }

  #checkGuards(block: Block): void {
    const tenant = this.#tenant(block), end = GUARD_BYTES + tenant.bytes;
    const before = this.#firstChange(block.address, GUARD_BYTES, GUARD);
    const after = this.#firstChange(block.address + end, block.bytes - end, GUARD);
    if (before < 0 && after < 0) return;
    this.#guarded.delete(block);
    const where = after >= 0
      ? `past its end, at offset ${tenant.bytes + after}`
      : `before its start, at offset ${before - GUARD_BYTES}`;
    this.#add("overrun", `Overrun: ${describe(tenant)} was written ${where}.`, tenant);
  }

  #checkPoison(block: Block): void {
    const tenant = this.#tenant(block), at = this.#firstChange(block.address, block.bytes, POISON);
    if (at >= 0) {
      this.#add(
        "write-after-free",
        `Write after free: ${describe(tenant)} was written at offset ${at - GUARD_BYTES}.`,
        tenant,
      );
    }
  }

  #add(kind: DebugReport["kind"], text: string, { frames }: Tenant): void {
    this.#reports.push({ kind, message: `${text} It was allocated\n${formatStack(frames)}` });
  }

  /** Checks and poisons a block that is about to be freed. Not one that a graph or a capture is involved with. */
  inspect(block: Block, users: Users | null): void {
    const { context, device: { defaultStream } } = this.#core;
    if (!this.#guarded.has(block) || context.capture !== undefined || users?.graphs.some((graph) => !graph.closed)) {
      return;
    }
    context.ignoringFault(() => {
      context.drain();
      for (const { timeline, ticket } of users?.fences() ?? []) timeline.waitUntilOver(ticket);
      this.evict(QUARANTINE_BYTES - block.bytes, QUARANTINE_BLOCKS - 1);
      this.#checkGuards(block);
      this.#guarded.delete(block);
      context.call((driver) => driver.fill(block.address, POISON, block.bytes, defaultStream.handle));
      defaultStream.synchronize();
      this.#poisoned = block;
    });
  }

  /** Takes a freed block into quarantine, if `inspect` has poisoned it. */
  keep(block: Block): boolean {
    this.#guarded.delete(block);
    if (this.#poisoned !== block) return false;
    this.#poisoned = undefined;
    this.quarantine.add(block);
    this.#quarantinedBytes += block.bytes;
    return true;
  }

  /** Checks and releases the oldest freed blocks, until no more than this is held. */
  evict(bytes = 0, blocks = 0): void {
    const { context, heap, cache, recorder } = this.#core;
    let drained = false;
    for (const block of this.quarantine) {
      if (this.#quarantinedBytes <= bytes && this.quarantine.size <= blocks) return;
      // A stray write may be queued on any stream.
      if (!drained) context.drain();
      drained = true;
      // Reading on the default stream could break a capture, which then gets the memory unchecked.
      if (context.capture === undefined) this.#checkPoison(block);
      this.quarantine.delete(block);
      this.#quarantinedBytes -= block.bytes;
      const size = sizeClassOf(this.#tenant(block).bytes);
      recorder.reusable(block);
      heap.put(cache.idle[size], block);
    }
  }

  /** Checks every buffer, live and freed. */
  checkAll(): void {
    this.#core.context.drain();
    for (const block of this.#guarded) this.#checkGuards(block);
    this.evict();
  }

  /** Runs as the pool closes, before its memory goes. */
  close(): void {
    this.#core.context.ignoringFault(() => this.checkAll());
    this.#guarded.clear();
    this.quarantine.clear();
    this.#quarantinedBytes = 0;
    this.#addLeaks([...this.#core.recorder.tenants.values()].filter(({ freed }) => !freed), "still live at close");
  }

  #addLeaks(tenants: Tenant[], how: string): void {
    for (const [frames, group] of Map.groupBy(tenants, (tenant) => tenant.frames)) {
      const labels = [...new Set(group.flatMap(({ label }) => label ? JSON.stringify(label) : []))].slice(0, 5);
      const size = formatSize(group.reduce((sum, { bytes }) => sum + bytes, 0));
      const what = `${group.length} buffer${group.length === 1 ? "" : "s"} (${[size, ...labels].join(", ")})`;
      this.#leaks.push(`Leak: ${what} never freed, and ${how}. Allocated\n${formatStack(frames)}`);
    }
  }

  #deliverLeaks(): void {
    for (const message of this.#leaks.splice(0)) {
      if (this.#onReport === undefined) console.warn(`gpupool: ${message}`);
      else this.#onReport({ kind: "leak", message });
    }
  }

  /** Delivers what the checks have found. Called once the pool is in order again, since it may throw. */
  deliver(): void {
    this.#deliverLeaks();
    const reports = this.#reports;
    if (reports.length === 0) return;
    this.#reports = [];
    if (this.#onReport === undefined) throw new Error(reports.map(({ message }) => message).join("\n"));
    for (const report of reports) this.#onReport(report);
  }
}

import type { GpuStream } from "../../device/stream.ts";
import type { Block } from "../../heap/block.ts";
import type { SnapshotEvent } from "../../insight/snapshot.ts";
import type { OutOfMemoryError } from "../out_of_memory.ts";
import type { Settings } from "../settings.ts";
import { History } from "./history.ts";
import { LogFile } from "./log_file.ts";
import { captureStack } from "./stack.ts";
import type { Tenant } from "./tenant.ts";

/** Keeps labels, history and the log. While `active`, the pool takes its careful paths and reports everything here. */
export class Recorder {
  readonly active: boolean;
  /** For live and pending blocks: all of them if `active`, and otherwise those with a label. */
  readonly tenants = new Map<Block, Tenant>();
  readonly history: History | undefined;
  readonly #logPath: string | URL | undefined;
  #log: LogFile | undefined;
  readonly #stacks: boolean;

  constructor({ history, log, debug }: Settings) {
    this.active = Boolean(history ?? log ?? debug);
    this.history = history && new History(history.maxEvents);
    this.#logPath = log;
    this.#stacks = Boolean(history?.stacks || debug);
  }

  /** Opens the log, once there is a pool to close it. */
  start(): void {
    if (this.#logPath !== undefined) this.#log = new LogFile(this.#logPath);
  }

  #describe(address: number, bytes: number, stream?: GpuStream): Tenant {
    const frames = this.#stacks && stream !== undefined ? captureStack() : [];
    return { address, bytes, stream: stream?.handle ?? 0n, frames, label: "", freed: false };
  }

  tenantOf(block: Block, bytes: number, stream: GpuStream): Tenant {
    let tenant = this.tenants.get(block);
    if (tenant === undefined) this.tenants.set(block, tenant = this.#describe(block.address, bytes, stream));
    return tenant;
  }

  allocated(block: Block, bytes: number, stream: GpuStream): void {
    if (!this.active) return;
    const tenant = this.tenantOf(block, bytes, stream);
    this.history?.add("alloc", tenant);
    this.#log?.add("allocate", tenant);
  }

  freed(block: Block): void {
    const tenant = this.tenants.get(block);
    if (tenant === undefined) return;
    tenant.freed = true;
    this.history?.add("free_requested", tenant);
    this.#log?.add("free", tenant);
  }

  /** A freed block is about to be shelved. */
  reusable(block: Block): void {
    const tenant = this.tenants.get(block);
    if (tenant === undefined) return;
    this.tenants.delete(block);
    this.history?.add("free_completed", tenant);
  }

  segment(action: SnapshotEvent["action"] & `segment_${string}`, address: number, bytes: number): void {
    this.history?.add(action, this.#describe(address, bytes));
  }

  failed(error: OutOfMemoryError, stream: GpuStream): void {
    const request = this.#describe(0, error.requestedBytes, stream);
    const free = Math.min(error.deviceFreeBytes, error.limit - error.reservedBytes);
    this.history?.add("oom", request, { device_free: free, reason: error.reason });
    this.#log?.add("allocate failure", request);
  }

  close(): void {
    this.tenants.clear();
    this.#log?.close();
  }
}

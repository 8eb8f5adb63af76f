// The Device that programs get. It adds to the one that pools rest on the calls that rest on pools.
import { checkNoMore } from "../util/check.ts";
import type { CompileOptions, Module, SharedEvent } from "../device/api.ts";
import { compile } from "../device/compile.ts";
import { GpuDevice } from "../device/device.ts";
import { GpuSharedEvent } from "../device/shared_event.ts";
import { ForeignMemory } from "../interop/foreign.ts";
import type { Device, WrapMemoryOptions, WrapOptions } from "../pool/api.ts";
import type { DeviceBuffer } from "../storage/api.ts";

export class PublicDevice extends GpuDevice implements Device {
  wrapMemory(
    pointer: Deno.PointerValue | number | bigint,
    byteLength: number,
    options: WrapMemoryOptions = {},
  ): DeviceBuffer {
    return ForeignMemory.of(this).wrap(pointer, byteLength, options);
  }

  async openShared(token: string, options: WrapOptions = {}): Promise<DeviceBuffer> {
    return await ForeignMemory.of(this).open(token, options);
  }

  createSharedEvent(...extra: unknown[]): SharedEvent {
    checkNoMore("createSharedEvent() takes no flags", extra);
    return GpuSharedEvent.create(this.streams);
  }

  openSharedEvent(token: string): SharedEvent {
    return GpuSharedEvent.open(this.streams, token);
  }

  compile(source: string, options: CompileOptions = {}): Promise<Module> {
    return compile(this.streams, source, options);
  }
}

import type { GpuStream } from "../device/stream.ts";
import { PoolBuffer } from "./buffer.ts";
import { HostBuffer } from "./pinned_buffer.ts";
import { shouldStageWrite, stage } from "./staging.ts";

export class GpuBuffer extends PoolBuffer {
  protected upload(offset: number, data: Uint8Array, stream: GpuStream): void {
    const address = this.share(stream) + offset;
    if (!shouldStageWrite(this.core, data.length, stream)) {
      return stream.context.call((driver) => driver.upload(address, data, stream.handle));
    }
    using staged = stage(this.core, data.length);
    staged.view().set(data);
    this.copyFrom(staged, { offset, stream });
  }

  protected download(offset: number, into: Uint8Array, stream: GpuStream): void {
    const address = this.share(stream) + offset;
    stream.context.call((driver) => driver.download(into, address, stream.handle));
  }

  protected async downloadAsync(sourceOffset: number, into: Uint8Array, stream: GpuStream): Promise<void> {
    const options = { sourceOffset, byteLength: into.length, stream }, pinned = HostBuffer.ownerOf(into);
    if (pinned !== undefined) {
      pinned.copyFrom(this, { ...options, offset: into.byteOffset });
      return await stream.done();
    }
    using staged = stage(this.core, into.length);
    staged.copyFrom(this, options);
    await stream.done();
    if (this.core.closed) throw new TypeError("The pool was closed before readAsync() finished");
    staged.forgetStreams();
    into.set(staged.view());
  }

  protected setBytes(offset: number, bytes: number, byte: number, stream: GpuStream): void {
    const address = this.share(stream) + offset;
    stream.context.call((driver) => driver.fill(address, byte, bytes, stream.handle));
  }
}

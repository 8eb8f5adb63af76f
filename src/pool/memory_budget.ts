// A budget of a `MemoryPool`, which has that pool's other kinds of buffer too.
import type { Stream } from "../device/api.ts";
import type { Entry } from "../observe/stack.ts";
import type { DeviceBuffer } from "../storage/api.ts";
import type { PoolBuffer } from "../storage/buffer.ts";
import type {
  MemoryBudget,
  ResizableBuffer,
  ResizableOptions,
  SharedBuffer,
  SparseBuffer,
  SpillableBuffer,
} from "./api.ts";
import { PoolBudget } from "./budget.ts";
import { allocateResizable } from "./resizable.ts";
import { allocateShared } from "./shared.ts";
import { allocateSparse } from "./sparse.ts";
import { allocateSpillable } from "./spill/buffer.ts";

export class MemoryPoolBudget extends PoolBudget<DeviceBuffer> implements MemoryBudget {
  #charged<B extends DeviceBuffer>(bytes: number, stream: Stream | undefined, entry: Entry, allocate: () => B): B {
    return this.charging(bytes, stream, entry, () => allocate() as DeviceBuffer as PoolBuffer) as DeviceBuffer as B;
  }

  allocateResizable(bytes: number, options: ResizableOptions): ResizableBuffer {
    const entry = this.allocateResizable;
    return this.#charged(bytes, options?.stream, entry, () => allocateResizable(this.core, bytes, options, entry));
  }

  allocateSpillable(bytes: number, stream?: Stream): SpillableBuffer {
    const entry = this.allocateSpillable;
    return this.#charged(bytes, stream, entry, () => allocateSpillable(this.core, bytes, stream, entry));
  }

  allocateSparse(bytes: number, stream?: Stream): SparseBuffer {
    const entry = this.allocateSparse;
    return this.#charged(0, stream, entry, () => allocateSparse(this.core, bytes, stream, entry));
  }

  allocateShared(bytes: number, stream?: Stream): SharedBuffer {
    const entry = this.allocateShared;
    return this.#charged(bytes, stream, entry, () => allocateShared(this.core, bytes, stream, entry));
  }
}

import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import type { Handle } from "../device/driver.ts";
import { partitionPoint } from "../util/search.ts";
import type { Gpu } from "./gpu.ts";
import { Handles, type Machine } from "./machine.ts";
import type { Mapping } from "./memory.ts";
import { Store } from "./store.ts";

interface Page {
  readonly gpu: Gpu;
  readonly bytes: number;
  readonly store: Store;
  readonly exportable: boolean;
  /** Its handles, descriptors and mappings. The memory goes with the last of them. */
  references: number;
}

function check(condition: unknown, complaint: string): asserts condition {
  if (!condition) throw new CudaError(C.cudaErrorInvalidValue, complaint);
}

/** The simulated virtual memory calls. Like CUDA's, they wait for nothing. */
export class Pager {
  readonly #machine: Machine;
  /** An imported page is reached from the GPU that imported it. */
  readonly #pages = new Handles<{ page: Page; ordinal: number }>("page");
  readonly #descriptors = new Handles<Page>("descriptor");
  /** In address order, since new addresses are the highest. `used` holds those that have ever been mapped. */
  readonly #ranges: { base: number; bytes: number; used: Set<number> }[] = [];
  readonly #mapped = new Map<number, { page: Page; mapping: Mapping }>();
  #addresses = 0;

  constructor(machine: Machine) {
    this.#machine = machine;
  }

  census(): Record<string, number> {
    return {
      pages: this.#pages.size,
      descriptors: this.#descriptors.size,
      ranges: this.#ranges.length,
      addresses: this.#addresses,
    };
  }

  #checkGranular(...values: number[]): void {
    this.#machine.gpu();
    const odd = values.find((value) => !(value > 0 && value % this.#machine.pageBytes === 0));
    if (odd !== undefined) check(false, `${odd} is not a multiple of the granularity`);
  }

  reserveRange(bytes: number): number {
    this.#checkGranular(bytes);
    if (this.#addresses + bytes > this.#machine.gpu().addressCap) {
      throw new CudaError(C.cudaErrorMemoryAllocation, "Out of simulated addresses");
    }
    const base = this.#machine.space.reserve(bytes);
    this.#addresses += bytes;
    this.#ranges.push({ base, bytes, used: new Set() });
    return base;
  }

  /** Of the first range that ends after an address. */
  #rangeIndex(address: number): number {
    return partitionPoint(this.#ranges, ({ base, bytes }) => base + bytes <= address);
  }

  freeRange(address: number, bytes: number): void {
    this.#checkGranular(address, bytes);
    const index = this.#rangeIndex(address);
    const range = this.#ranges.at(index);
    check(range?.base === address && range.bytes === bytes, "A range is freed whole, as it was reserved");
    check(this.#machine.space.find(address, bytes) === undefined, "The range still has pages mapped");
    this.#ranges.splice(index, 1);
    this.#addresses -= bytes;
  }

  createPage(ordinal: number, bytes: number, exportable: boolean): Handle {
    const gpu = this.#machine.gpus[ordinal];
    this.#checkGranular(bytes);
    this.#machine.checkCurrent(gpu, "page");
    gpu.charge(bytes);
    return this.#pages.add({ page: { gpu, bytes, store: new Store(), exportable, references: 1 }, ordinal });
  }

  exportPage(handle: Handle): number {
    const { page } = this.#pages.get(handle);
    check(page.exportable, "The page was not made for exporting");
    page.references++;
    return Number(this.#descriptors.add(page));
  }

  importPage(descriptor: number): Handle {
    const page = this.#descriptors.get(BigInt(descriptor));
    const { ordinal } = this.#machine.gpu();
    page.references++;
    return this.#pages.add({ page, ordinal });
  }

  closeDescriptor(descriptor: number): void {
    this.#drop(this.#descriptors.remove(BigInt(descriptor)));
  }

  #drop(page: Page): void {
    if (--page.references === 0) page.gpu.used -= page.bytes;
  }

  releasePage(handle: Handle): void {
    this.#machine.gpu();
    this.#drop(this.#pages.remove(handle).page);
  }

  map(base: number, bytes: number, handle: Handle): void {
    const { page, ordinal } = this.#pages.get(handle);
    const { space } = this.#machine;
    const range = this.#ranges.at(this.#rangeIndex(base));
    const inside = range !== undefined && range.base <= base && base + bytes <= range.base + range.bytes;
    this.#checkGranular(base, bytes);
    check(inside && bytes === page.bytes, "A whole page is mapped, inside a reserved range");
    check(space.find(base, bytes) === undefined, "The address is mapped already");
    const mapping = {
      base,
      bytes,
      store: page.store,
      ordinal,
      accessible: false,
      replaces: range.used.has(base),
    };
    space.add(mapping);
    range.used.add(base);
    page.references++;
    this.#mapped.set(base, { page, mapping });
  }

  #whole(address: number, bytes: number): { page: Page; mapping: Mapping } {
    const found = this.#mapped.get(address);
    this.#checkGranular(address, bytes);
    check(found?.mapping.bytes === bytes, "The range is not exactly one mapping");
    return found;
  }

  grantAccess(address: number, bytes: number, ordinal: number, readOnly: boolean): void {
    const { mapping } = this.#whole(address, bytes);
    mapping.accessible = mapping.ordinal === ordinal;
    mapping.readOnly = readOnly;
  }

  unmap(address: number, bytes: number): void {
    const { page, mapping } = this.#whole(address, bytes);
    this.#machine.space.remove(mapping);
    this.#mapped.delete(address);
    this.#drop(page);
  }
}

import { checkInteger, checkString, show } from "../../util/check.ts";
import type { Stream } from "../../device/api.ts";
import type { GpuStream } from "../../device/stream.ts";
import type { Extent, Lifetime } from "./lifetime.ts";

/** A part of a buffer. It owns nothing: every use of it is a use of the whole. */
export class Subarray implements Extent {
  readonly whole: Lifetime;
  readonly start: number;
  readonly bytes: number;
  /** The subarray that it was cut from, if it was not cut from the whole. */
  readonly #parent: Subarray | undefined;
  /** Shared by a subarray and all that descend from it. It counts the frees of those that have children. */
  readonly #family: { parentsEnded: number };
  /** That count when its ancestors were last seen to be live, so that a use does not walk up to them. */
  #checkedAt: number;
  #hasChildren = false;
  #ended = false;
  #label = "";

  constructor(parent: Extent, begin: number, end: number = parent.bytes) {
    parent.checkLive();
    checkInteger("The begin of a subarray", begin, 0, parent.bytes);
    checkInteger("The end of a subarray", end, begin, parent.bytes);
    this.whole = parent.whole;
    this.start = parent.start + begin;
    this.bytes = end - begin;
    this.#parent = parent instanceof Subarray ? parent : undefined;
    this.#family = this.#parent === undefined ? { parentsEnded: 0 } : this.#parent.#family;
    this.#checkedAt = this.#family.parentsEnded;
    if (this.#parent !== undefined) this.#parent.#hasChildren = true;
  }

  get freed(): boolean {
    return this.#ended || this.whole.freed || (this.#checkedAt !== this.#family.parentsEnded && this.#orphaned());
  }

  #orphaned(): boolean {
    for (let ancestor = this.#parent; ancestor !== undefined; ancestor = ancestor.#parent) {
      if (ancestor.#ended) return true;
    }
    this.#checkedAt = this.#family.parentsEnded;
    return false;
  }

  get label(): string {
    return this.#label;
  }

  set label(label: string) {
    this.checkLive();
    this.#label = checkString("A label", label);
  }

  checkLive(): void {
    const { whole, start, bytes } = this;
    if (this.#ended) throw new TypeError(`Use after free: ${this.#describe()} was freed`);
    if (this.freed) throw new TypeError(`Use after free: the parent of ${this.#describe()} was freed`);
    whole.checkLive();
    if (start + bytes > whole.bytes) {
      throw new RangeError(`Cannot use ${this.#describe()} at ${start}: its buffer has shrunk to ${whole.bytes} bytes`);
    }
  }

  exposeAddress(): number {
    this.checkLive();
    return this.#within(this.whole.exposeAddress());
  }

  useInKernel(stream: GpuStream): number {
    this.checkLive();
    return this.#within(this.whole.useInKernel(stream));
  }

  #within(address: number): number {
    return this.bytes === 0 ? 0 : address + this.start;
  }

  recordStream(stream: Stream): void {
    this.checkLive();
    this.whole.recordStream(stream);
  }

  free(): void {
    if (this.#ended) throw new TypeError(`Double free: ${this.#describe()} was freed before`);
    this.#ended = true;
    if (this.#hasChildren) this.#family.parentsEnded++;
  }

  #describe(): string {
    return `${this.#label === "" ? "this subarray" : `the subarray ${show(this.#label)}`} of ${this.bytes} bytes`;
  }

  toString(): string {
    const where = this.freed ? "freed" : `from ${this.start} in { ${this.whole} }`;
    return `${this.#label && `${show(this.#label)}, `}${this.bytes} bytes, ${where}`;
  }
}

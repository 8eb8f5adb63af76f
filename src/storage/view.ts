import { checkInteger, checkString, show } from "../util/check.ts";
import type { Storage } from "./storage.ts";

/** The bytes of a storage that one handle stands for. It owns the storage, or else it dies with its parent. */
export class View {
  readonly storage: Storage;
  readonly start: number;
  /** The scope that has adopted its handle, or `null` if that has let it go again. Any other scope leaves it alone. */
  adopter: object | null | undefined;
  /** What the program holds. */
  handle: unknown;
  /** Undefined for all of the storage, whose size may change. */
  readonly #bytes: number | undefined;
  #parent: View | undefined;
  /** The storage's `parentsEnded` when its ancestors were last seen to be live. */
  #checkedAt: number;
  #hasChildren = false;
  #ended = false;
  #label = "";

  constructor(storage: Storage, start = 0, bytes?: number, parent?: View) {
    this.storage = storage;
    this.start = start;
    this.#bytes = bytes;
    this.#parent = parent;
    this.#checkedAt = storage.parentsEnded;
  }

  /** The view of a handle that has been freed without ever needing one. */
  static ofFreed(storage: Storage): View {
    const view = new View(storage);
    storage.handles = 0;
    view.#ended = true;
    return view;
  }

  get whole(): boolean {
    return this.#bytes === undefined;
  }

  get bytes(): number {
    return this.#bytes ?? this.storage.bytes;
  }

  /** The view that keeps it alive, which may be itself. */
  get root(): View {
    let root = this.#parent;
    while (root !== undefined && root.#parent !== undefined) root = root.#parent;
    return root ?? this;
  }

  get freed(): boolean {
    const { storage } = this;
    return this.#ended || storage.handles === 0 || (this.#checkedAt !== storage.parentsEnded && this.#orphaned());
  }

  #orphaned(): boolean {
    for (let ancestor = this.#parent; ancestor !== undefined; ancestor = ancestor.#parent) {
      if (ancestor.#ended) return true;
    }
    this.#checkedAt = this.storage.parentsEnded;
    return false;
  }

  /** The label of a whole buffer is its storage's, and so the same for every handle. */
  get label(): string {
    return this.whole ? this.storage.label : this.#label;
  }

  set label(label: string) {
    this.checkLive();
    checkString("A label", label);
    if (this.whole) {
      this.storage.label = label;
      this.storage.owner.noteLabel(this.storage);
    } else this.#label = label;
  }

  checkLive(): void {
    const { storage } = this;
    const outside = this.#bytes !== undefined && this.start + this.#bytes > storage.bytes;
    if (this.freed || storage.owner.closed || storage.owner.asleep || outside) this.#refuse();
  }

  #refuse(): never {
    const { storage, start } = this;
    if (this.freed) {
      const reason = storage.takenBecause;
      const what = this.#ended || this.#parent === undefined ? this.describe() : `the parent of ${this.describe()}`;
      throw new TypeError(`Use after free: ${what} was freed${reason === undefined ? "" : `, because ${reason}`}`);
    }
    storage.checkOwner();
    throw new RangeError(`Cannot use ${this.describe()} at ${start}: its buffer has shrunk to ${storage.bytes} bytes`);
  }

  subarray(begin: number, end: number = this.bytes): View {
    this.checkLive();
    checkInteger("The begin of a subarray", begin, 0, this.bytes);
    checkInteger("The end of a subarray", end, begin, this.bytes);
    this.#hasChildren = true;
    return new View(this.storage, this.start + begin, end - begin, this);
  }

  retain(): View {
    this.checkLive();
    const view = new View(this.storage, this.start, this.#bytes);
    view.#label = this.#label;
    this.storage.handles++;
    return view;
  }

  /** Makes a live subarray an owner, as if it had come from `retain`. */
  outliveParent(): void {
    if (this.#parent === undefined || this.freed) return;
    this.#parent = undefined;
    this.storage.handles++;
  }

  free(): void {
    const { storage } = this;
    if (this.#ended) throw new TypeError(`Double free: ${this.describe()} was freed before`);
    const owns = this.#parent === undefined && !storage.freed;
    try {
      if (owns) storage.dropHandle();
    } catch (error) {
      // A debug report is thrown after the free. Any other failure leaves the buffer live.
      this.#ended = storage.freed;
      throw error;
    }
    this.#ended = true;
    if (this.#hasChildren) storage.parentsEnded++;
  }

  describe(): string {
    if (this.whole) return this.storage.describe();
    return `${this.#label === "" ? "this subarray" : `the subarray ${show(this.#label)}`} of ${this.bytes} bytes`;
  }

  toString(): string {
    const { storage, label } = this;
    const gone = this.freed || storage.owner.closed;
    const where = this.whole
      ? `at 0x${storage.address.toString(16)}`
      : `from ${this.start} in { ${new View(storage)} }`;
    return `${label && `${show(label)}, `}${this.bytes} bytes, ${gone ? "freed" : where}`;
  }
}

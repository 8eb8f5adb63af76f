/** A set that drops its stale members whenever it has doubled, so that adding one takes constant time on average. */
export class SweptSet<T> implements Iterable<T> {
  readonly #isStale: (member: T) => boolean;
  /** Made on first use, since most stay empty. */
  #members: Set<T> | undefined;
  #sweepAt = 2;

  constructor(isStale: (member: T) => boolean) {
    this.#isStale = isStale;
  }

  has(member: T): boolean {
    return this.#members?.has(member) ?? false;
  }

  add(member: T): void {
    const members = this.#members ??= new Set();
    if (members.size >= this.#sweepAt && !members.has(member)) {
      for (const old of members) if (this.#isStale(old)) members.delete(old);
      this.#sweepAt = 2 * members.size + 2;
    }
    members.add(member);
  }

  delete(member: T): boolean {
    return this.#members?.delete(member) ?? false;
  }

  clear(): void {
    this.#members = undefined;
  }

  [Symbol.iterator](): Iterator<T> {
    return (this.#members ?? []).values();
  }
}

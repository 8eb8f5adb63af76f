// The owner's handle on memory that other processes and Workers can open.
import { checkBoolean, checkOptions } from "../../util/check.ts";
import { type Block, NONE } from "../../heap/block.ts";
import { newToken } from "../../device/sharing/token.ts";
import { poolRegionOf } from "../cache/shelf.ts";
import type { Lane } from "../cache/lane.ts";
import type { ArenaRegion } from "../growth/pages/arena.ts";
import type { SharedBuffer, ShareOptions } from "../types.ts";
import { type MemoryKind, PoolBuffer } from "./buffer.ts";
import { Lifetime, type OwningPool } from "./lifetime.ts";

export class SharedLifetime extends Lifetime {
  /** By `readOnly`. */
  readonly #tokens = new Map<boolean, { text: string; withdraw(): void }>();
  readonly #live: Set<SharedLifetime>;

  /** `live` is the pool's set of them, which it is in until it is freed. */
  constructor(pool: OwningPool, lane: Lane, block: Block, bytes: number, live: Set<SharedLifetime>) {
    super(pool, lane, block, bytes);
    this.ensureUsers().shared = true;
    this.#live = live.add(this);
  }

  async share(readOnly: boolean): Promise<string> {
    const own = this.lane.stream;
    this.checkLive();
    own.context.checkNotCapturing("share a buffer");
    const others = this.users!.fencesForHost().map(({ timeline, ticket }) => timeline.done(ticket));
    await Promise.all([own.timeline.drained(), ...others]);
    this.checkLive();
    if (!this.#tokens.has(readOnly)) this.#publish(readOnly);
    return this.#tokens.get(readOnly)!.text;
  }

  #publish(readOnly: boolean): void {
    const { context } = this.lane.stream;
    const { exchange } = context.driver;
    const [{ address, page }] = (poolRegionOf(this.block) as ArenaRegion).arena.mapping.slots();
    const gpu = context.call((driver) => driver.deviceUuid(context.ordinal));
    const token = newToken("memory", exchange.owner);
    const withdraw = exchange.publish(token, {
      terms: { gpu, pageBytes: page.bytes, offset: this.address - address, byteLength: this.bytes, readOnly },
      describe: () => context.call((driver) => driver.exportPage(page.handle!)),
    });
    this.#tokens.set(readOnly, { text: token.text, withdraw });
  }

  /** Those who have opened the memory keep it. */
  withdraw(): void {
    for (const { withdraw } of this.#tokens.values()) withdraw();
    this.#tokens.clear();
    this.#live.delete(this);
  }

  override end(): boolean {
    this.withdraw();
    return super.end();
  }
}

export class SharedPoolBuffer extends PoolBuffer implements SharedBuffer {
  readonly #lifetime: SharedLifetime;

  constructor(lane: Lane<MemoryKind>, lifetime: SharedLifetime) {
    super(lane, NONE, lifetime.bytes);
    this.#lifetime = lifetime;
    PoolBuffer.attach(this, lifetime);
  }

  override async share(options: ShareOptions = {}): Promise<string> {
    checkOptions("share()", options, ["readOnly"]);
    return await this.#lifetime.share(checkBoolean("readOnly", options.readOnly ?? false));
  }

  override get [Symbol.toStringTag](): string {
    return "SharedBuffer";
  }
}

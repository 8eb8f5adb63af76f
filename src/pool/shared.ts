// The owner's side of memory that other processes and Workers can open.
import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import { Access } from "../device/arguments.ts";
import type { Resource } from "../device/context.ts";
import { newToken, randomHex } from "../device/sharing/token.ts";
import { whenReached } from "../device/timeline.ts";
import type { Entry } from "../observe/stack.ts";
import { type Home, PoolBuffer } from "../storage/buffer.ts";
import { sharedRecord } from "../storage/shared_records.ts";
import type { Storage } from "../storage/storage.ts";
import { View } from "../storage/view.ts";
import { checkBoolean, checkOptions } from "../util/check.ts";
import type { PageSource } from "../vm/mapping.ts";
import type { SharedBuffer, ShareOptions } from "./api.ts";
import type { DedicatedStorage } from "./buffers.ts";
import type { PoolCore } from "./core.ts";
import { allocateDedicated } from "./dedicated.ts";

const offers = new WeakMap<Storage, Tokens>();

/** The tokens of one live shared buffer. */
export class Tokens implements Resource {
  readonly storage: DedicatedStorage;
  readonly #core: PoolCore;
  readonly #id: string;
  /** By `readOnly`. */
  readonly #published = new Map<boolean, { text: string; withdraw(): void }>();

  constructor(core: PoolCore, storage: DedicatedStorage, id: string) {
    this.storage = storage;
    this.#core = core;
    this.#id = id;
    core.parts.add(this);
    storage.whenFreed(() => this.close());
  }

  get(readOnly: boolean): string {
    if (!this.#published.has(readOnly)) this.#publish(readOnly);
    return this.#published.get(readOnly)!.text;
  }

  #publish(readOnly: boolean): void {
    const { context, context: { driver: { exchange } } } = this.#core.device;
    const { address, bytes, dedicated: { range } } = this.storage;
    const [{ page }] = range.allSlots();
    const gpu = context.call((driver) => driver.deviceUuid(context.ordinal));
    const token = newToken("memory", exchange.owner);
    const withdraw = exchange.publish(token, {
      terms: { id: this.#id, gpu, pageBytes: page.bytes, offset: address - range.base, byteLength: bytes, readOnly },
      describe: () => context.call((driver) => driver.exportPage(page.handle!)),
    });
    this.#published.set(readOnly, { text: token.text, withdraw });
  }

  /** Those who have opened the memory keep it. */
  close(): void {
    for (const { withdraw } of this.#published.values()) withdraw();
    this.#published.clear();
    this.#core.parts.delete(this);
  }
}

export function allocateShared(core: PoolCore, bytes: number, named: unknown, entry: Entry): SharedBuffer {
  const { context, context: { ordinal } } = core.device;
  const request = core.request(bytes, named, "host", entry);
  const { stream } = request.cache;
  context.checkNotCapturing("allocate a shared buffer");
  context.driver.exchange.checkAvailable();
  if (!context.supports("sharing")) {
    throw new CudaError(C.cudaErrorNotSupported, `GPU ${ordinal} or its driver cannot pass memory to another process`);
  }
  const id = randomHex(16);
  const source: PageSource = { create: (driver, pageBytes) => driver.createPage(ordinal, pageBytes, true) };
  const shared = { uses: sharedRecord(id), origin: 0 };
  const storage = allocateDedicated(core, request, { mostBytes: bytes, source, shared });
  const { base, committedBytes } = storage.dedicated.range;
  storage.shared = true;
  offers.set(storage, new Tokens(core, storage, id));
  return core.finishing(SharedPoolBuffer.over(request.cache as Home, new View(storage)), () => {
    // Whoever opens it can read the whole page, and the driver may have given it another buffer's bytes.
    storage.use(stream, Access.overwrite, 0, bytes);
    context.call((driver) => driver.fill(base, 0, committedBytes, stream.handle));
    core.announce(storage, request);
  });
}

class SharedPoolBuffer extends PoolBuffer implements SharedBuffer {
  override async share(options: ShareOptions = {}): Promise<string> {
    checkOptions("share()", options, ["readOnly"]);
    const readOnly = checkBoolean("readOnly", options.readOnly ?? false);
    const view = PoolBuffer.viewOf(this);
    view.checkLive();
    this.stream.context.checkNotCapturing("share a buffer");
    await whenReached(view.storage.fences());
    view.checkLive();
    return offers.get(view.storage)!.get(readOnly);
  }

  override get [Symbol.toStringTag](): string {
    return "SharedBuffer";
  }
}

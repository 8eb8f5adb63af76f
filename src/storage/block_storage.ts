import type { StreamCache } from "../allocator/stream_cache.ts";
import type { Block } from "../heap/block.ts";
import { Storage, type StorageOptions } from "./storage.ts";

/** What a budget counts for one buffer. */
export interface Account {
  /** Throws `OutOfMemoryError` unless the buffer may count as this many bytes. */
  checkRoom(bytes: number): void;
  setBytes(bytes: number): void;
}

/** The storage of a block from a pool's cache. An empty buffer's is `NONE`. */
export class BlockStorage extends Storage {
  /** Its budget's hold on it, for a buffer whose size changes. */
  account: Account | undefined;
  readonly home: StreamCache;
  readonly block: Block;
  /** If so, the block is its capture's, and not the cache's. */
  inGraphMemory = false;

  constructor(home: StreamCache, block: Block, options: StorageOptions) {
    super(options);
    this.home = home;
    this.block = block;
  }
}

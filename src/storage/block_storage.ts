import type { StreamCache } from "../allocator/stream_cache.ts";
import type { Block } from "../heap/block.ts";
import { Storage, type StorageOptions } from "./storage.ts";

/** The storage of a block from a pool's cache. An empty buffer's is `NONE`. */
export class BlockStorage extends Storage {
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

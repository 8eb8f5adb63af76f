// Deliberate faults in the pool's stream ordering, to show that the tests for it can fail.
import { Cache } from "../../src/allocator/cache.ts";
import { Captures } from "../../src/allocator/captures.ts";
import { GpuGraph } from "../../src/device/graph.ts";
import { GpuStream } from "../../src/device/stream.ts";
import { Timeline } from "../../src/device/timeline.ts";
import { SpillableStorage } from "../../src/pool/spill/storage.ts";
import { Swap } from "../../src/pool/spill/swap.ts";
import { Pages } from "../../src/resources/pages.ts";
import { Dependents } from "../../src/storage/dependents.ts";
import { GraphUses } from "../../src/storage/graph_uses.ts";
import { PinnedStorage } from "../../src/storage/pinned_storage.ts";
import { Storage } from "../../src/storage/storage.ts";
import { Uses } from "../../src/storage/uses.ts";
import { AliasCache } from "../../src/vm/aliases.ts";
import { VirtualRange } from "../../src/vm/virtual_range.ts";
import { poolsOf } from "./invariants.ts";

function patch(prototype, methods) {
  const saved = Object.fromEntries(Object.keys(methods).map((name) => [name, prototype[name]]));
  Object.assign(prototype, methods);
  return { [Symbol.dispose]: () => Object.assign(prototype, saved) };
}

/** Replaces a method with one that is given the original, bound, before its arguments. */
function around(prototype, name, replacement) {
  const original = prototype[name];
  return patch(prototype, {
    [name](...args) {
      return replacement.call(this, original.bind(this), ...args);
    },
  });
}

/** Runs a method with another patched. */
function during(prototype, name, mutate) {
  return around(prototype, name, (original, ...args) => {
    using _mutation = mutate(...args);
    return original(...args);
  });
}

function withoutWaits() {
  return patch(GpuStream.prototype, { follow: () => false });
}

export const MUTANTS = {
  "a stream's cache is shared without waiting for its event": () => patch(Timeline.prototype, { idle: () => true }),
  "a pending free does not wait for its event": () => patch(Timeline.prototype, { over: () => true }),
  "a stream is not made to wait for memory that it takes": () => during(Cache.prototype, "handOver", withoutWaits),
};

export const ALIAS_MUTANTS = {
  "an alias mapping is unmapped without waiting for the streams that used it": () =>
    around(AliasCache.prototype, "release", (release, mapping) => release(mapping, [])),
  "pages are aliased from a stream that may still be using them": () =>
    around(Pages.prototype, "alias", function (alias, lists, units) {
      const pool = lists[0].user && poolsOf(lists[0].user).find(({ memory }) => memory.resource === this);
      return alias(pool?.memory.cache.allLists() ?? lists, units);
    }),
};

export const RANGE_MUTANTS = {
  "graphs that share memory are not ordered": () => patch(GraphUses.prototype, { launched() {} }),
  "a capture reuses a temporary before its side stream is joined": () =>
    around(Captures.prototype, "keep", (keep, block, home) => keep(block, home, [])),
  "a virtual range shrinks without waiting": () =>
    around(VirtualRange.prototype, "decommit", (decommit, start, end) => decommit(start, end, [])),
};

export const SLEEP_MUTANTS = {
  "a pool sleeps without waiting for queued work": () => patch(Dependents.prototype, { fences: () => [] }),
};

const NOTHING = { [Symbol.dispose]() {} };

function withoutHostWaits() {
  return patch(Timeline.prototype, { wait() {} });
}

/** Leaves out the waits of a graph's launch, either at its first or at all the later ones. */
function launchesWithoutWaits(first) {
  return around(GpuGraph.prototype, "launch", function (launch, stream) {
    using _mutation = (this.lastRun === undefined) === first ? withoutWaits() : NOTHING;
    return launch(stream);
  });
}

/** Changes what the record says that a use has to follow. */
function misreading(change) {
  return during(Uses.prototype, "order", () => around(Uses.prototype, "recorded", change));
}

/** One for each kind of wait that orders the uses of a buffer. */
export const ORDER_MUTANTS = {
  "a read does not wait for a write": () => misreading((recorded, use) => use.writes ? recorded(use) : []),
  "a write does not wait for a read": () => misreading((recorded, use) => recorded({ ...use, writes: false })),
  "a write does not wait for a write": () =>
    misreading((recorded, use) => {
      const writes = recorded({ ...use, writes: false });
      return use.writes ? recorded(use).filter((fence) => !writes.includes(fence)) : writes;
    }),
  "a second stream does not wait for the work from before it came": () =>
    during(Storage.prototype, "use", () =>
      patch(Timeline.prototype, {
        fenceAt() {
          return { timeline: this, value: 0 };
        },
      })),
  "a graph's first launch waits for nothing": () => launchesWithoutWaits(true),
  "a graph's later launches wait for nothing": () => launchesWithoutWaits(false),
  "plain work does not wait for a graph": () => patch(Uses.prototype, { recordGraphs() {} }),
  "a graph does not wait for another": () => patch(GraphUses.prototype, { launched() {} }),
  "a capture's streams do not wait for each other": () => patch(GraphUses.prototype, { order() {} }),
  "view() does not wait": () => during(PinnedStorage.prototype, "prepareView", withoutHostWaits),
  "the host's reads and writes do not wait": () => during(PinnedStorage.prototype, "settled", withoutHostWaits),
  "a write does not wait for a readAsync()": () => patch(Uses.prototype, { finishHostReads() {} }),
  "an eviction does not wait for the buffer's work": () => during(Swap.prototype, "evict", withoutWaits),
  "a restore does not wait for the frame's last owner": () => during(Swap.prototype, "restore", withoutWaits),
  "a use does not wait for the restore": () =>
    around(SpillableStorage.prototype, "attach", (attach, page, frame) => attach(page, frame, [])),
  "freed memory does not wait for other streams": () =>
    around(Cache.prototype, "release", (release, block, home, _fences, after) => release(block, home, [], after)),
};

// Which of a pool's bytes have to survive its sleep.
import { type Block, bytesOf, totalBytes } from "../../heap/block.ts";
import { addressOf } from "../../heap/region.ts";
import { poolRegionOf, Shelf } from "../cache/shelf.ts";
import type { Growth } from "../growth/growth.ts";
import type { Arenas } from "../growth/pages/arena.ts";
import type { Span } from "../growth/reserve.ts";

/** Every block that is neither free nor `unwanted`, where its pages are at home. A slab is kept whole or not at all. */
export function keptSpans(growth: Growth, arenas: Arenas, unwanted: ReadonlySet<Block>): Span[] {
  function isKept(block: Block): boolean {
    const slab = poolRegionOf(block).children.get(block);
    return slab?.blocks().some(isKept) ?? (Shelf.holding(block) === undefined && !unwanted.has(block));
  }
  const blocks = [...growth.layout().flat(), ...[...arenas.all].flatMap((arena) => arena.blocksInUse())];
  return blocks.filter(isKept).flatMap(homeOf).map((block) => ({ address: addressOf(block), bytes: bytesOf(block) }));
}

/** A loan's bytes are those of the blocks that it has borrowed. */
function homeOf(block: Block): readonly Block[] {
  const { parents } = poolRegionOf(block);
  return parents.length > 0 ? parents : [block];
}

/** The reserve, as a snapshot's segments show it. */
export function reservedSpans(growth: Growth, arenas: Arenas): Span[] {
  return [
    ...growth.layout().map((stretch) => ({ address: addressOf(stretch[0]), bytes: totalBytes(stretch) })),
    ...[...arenas.all].filter(({ bytes }) => bytes > 0).map(({ base, bytes }) => ({ address: base, bytes })),
  ];
}

/** How many busy streams an ordinary miss asks about before it gives up on the rest. Each costs a driver call. */
export const PATIENCE = 8;

/**
 * Visits items, longest unvisited first, and removes those that `visit` says are done with. It stops after `patience`
 * that are not, so its time does not depend on their number.
 */
export function visitInTurn<T>(items: Set<T>, patience: number, visit: (item: T) => boolean): void {
  let left = items.size;
  for (const item of items) {
    if (left-- === 0 || patience === 0) return;
    const done = visit(item);
    items.delete(item);
    if (done) continue;
    items.add(item);
    patience--;
  }
}

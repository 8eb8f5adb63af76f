/** Runs a clean-up for every item even if some fail, and then throws the first failure. */
export function cleanUpEach<T>(items: Iterable<T>, cleanUp: (item: T) => void): void {
  const failures: unknown[] = [];
  for (const item of items) {
    try {
      cleanUp(item);
    } catch (error) {
      failures.push(error);
    }
  }
  if (failures.length > 0) throw failures[0];
}

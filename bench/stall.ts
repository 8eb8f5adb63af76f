/** How long an action takes, and the longest that the event loop stands still meanwhile. */
export async function timeWithStall(action: () => unknown): Promise<{ milliseconds: number; stall: number }> {
  const start = performance.now();
  let last = start;
  let stall = 0;
  const tick = () => {
    stall = Math.max(stall, performance.now() - last);
    last = performance.now();
  };
  const timer = setInterval(tick, 1);
  await action();
  clearInterval(timer);
  tick();
  return { milliseconds: last - start, stall };
}

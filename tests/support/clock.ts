/** Makes each reading of `performance.now()` this much later than the one before, until the result is disposed. */
export function clockThatGains(milliseconds) {
  let now = performance.now();
  performance.now = () => now += milliseconds;
  return { [Symbol.dispose]: () => delete performance.now };
}

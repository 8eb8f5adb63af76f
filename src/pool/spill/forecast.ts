// When a buffer will next be used, going by its own past. Time counts the uses of all of a pool's spillable buffers.

/** Enough for a cycle that uses a buffer eight times. Forward, backward and an update are three. */
const MOST_INTERVALS = 16;
/** A use may come this share of its interval early or late. */
const TOLERANCE = 1 / 16;
/** How much of its weight a wrong forecast keeps at each later use. Two in a row make a buffer irregular. */
const MEMORY = 0.75;
const MOST_ERRORS = 1.5;

function agree(a: number, b: number): boolean {
  return Math.abs(a - b) <= TOLERANCE * b;
}

/** The interval that followed the longest earlier run which ends as these do; or else the latest. */
function nextInterval(intervals: readonly number[]): number {
  const count = intervals.length;
  let best = { period: 1, matches: 0 };
  for (let period = 1; period < count; period++) {
    let matches = 0;
    while (period + matches < count && agree(intervals.at(-1 - matches)!, intervals.at(-1 - matches - period)!)) {
      matches++;
    }
    if (matches > best.matches) best = { period, matches };
  }
  return intervals[count - best.period];
}

export class Forecast {
  #lastUse: number | undefined;
  readonly #intervals: number[] = [];
  /** The interval after its latest use: the one that should come if it is regular, and otherwise its mean. */
  #expected: number | undefined;
  #predicted: number | undefined;
  #errors = 0;

  noteUse(now: number): void {
    const intervals = this.#intervals;
    const interval = now - (this.#lastUse ?? now);
    this.#lastUse = now;
    if (interval === 0) return;
    const wrong = this.#predicted !== undefined && !agree(interval, this.#predicted);
    this.#errors = MEMORY * this.#errors + Number(wrong);
    if (intervals.push(interval) > MOST_INTERVALS) intervals.shift();
    this.#predicted = nextInterval(intervals);
    this.#expected = this.irregular ? intervals.reduce((a, b) => a + b) / intervals.length : this.#predicted;
  }

  /** Whether it is used at random, as an expert is. Then how often it is used says more than when it last was. */
  get irregular(): boolean {
    return this.#errors >= MOST_ERRORS;
  }

  /** Whether it has been used twice. Until then its forecast is a guess. */
  get hasInterval(): boolean {
    return this.#expected !== undefined;
  }

  /** Whether it has kept to a cycle so far, and is not overdue. `cycle` is as for `distance`. */
  isDue(now: number, cycle: number): boolean {
    if (this.#lastUse === undefined || this.irregular) return false;
    return now - this.#lastUse <= (1 + TOLERANCE) * (this.#expected ?? cycle);
  }

  /** The time until its next use. One that has been used only once is taken to come round again after `cycle`. */
  distance(now: number, cycle: number): number {
    if (this.#lastUse === undefined) return Infinity;
    const age = now - this.#lastUse;
    const expected = this.#expected ?? cycle;
    if (this.irregular) return Math.max(expected, (expected + age) / 2);
    // The longer it is overdue, the less likely it is to come at all.
    return age <= (1 + TOLERANCE) * expected ? Math.max(0, expected - age) : age;
  }
}

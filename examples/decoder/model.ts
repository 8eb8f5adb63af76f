// The model's shape and weights. It is untrained, so it writes noise, but it uses memory as a real decoder does.
// All its arithmetic is on integers, so a token is the same on every device and in every batch.

// decoder.cu repeats the constants that it needs.
export const VOCABULARY = 256;
export const WIDTH = 64;
export const HIDDEN = 128;
export const LAYERS = 2;
/** The most tokens in a sequence: its prompt and all that is generated. */
export const CONTEXT = 1024;

/** One position's keys and values, as 32-bit integers: [layer][key, value][WIDTH]. */
export const POSITION_BYTES = LAYERS * 2 * WIDTH * 4;
/** One token's logits, as 32-bit integers. */
export const LOGITS_BYTES = VOCABULARY * 4;

/** A matrix has a row for each input. */
export interface Layer<T> {
  /** WIDTH × 3 WIDTH: the query, the key and the value. */
  readonly qkv: T;
  /** WIDTH × WIDTH. */
  readonly mix: T;
  /** WIDTH × HIDDEN. */
  readonly up: T;
  /** HIDDEN × WIDTH. */
  readonly down: T;
}

export interface Tensors<T> {
  /** VOCABULARY × WIDTH. */
  readonly tokens: T;
  /** CONTEXT × WIDTH. */
  readonly positions: T;
  readonly layers: readonly Layer<T>[];
  /** WIDTH × VOCABULARY. */
  readonly head: T;
}

/** A weight is one signed byte. */
export const WEIGHT_BYTES = WIDTH * (2 * VOCABULARY + CONTEXT + LAYERS * (4 * WIDTH + 2 * HIDDEN));

/** A model may be made deeper with stages, which come after the layers. Each is 2 MiB of feed-forward blocks. */
export const BLOCKS_IN_STAGE = 128;
export const STAGE_BYTES = BLOCKS_IN_STAGE * 2 * WIDTH * HIDDEN;

/** Stands in for training. */
export function seededWeights(seed: number, stages = 0): Int8Array {
  let state = seed;
  return Int8Array.from({ length: WEIGHT_BYTES + stages * STAGE_BYTES }, () => {
    state = (Math.imul(state, 1664525) + 1013904223) | 0;
    return state >> 24;
  });
}

/** Cuts the weights into tensors without copying, whether they are in an `Int8Array` or in a `DeviceBuffer`. */
export function cutTensors<T>(weights: { subarray(begin: number, end: number): T }): Tensors<T> {
  let end = 0;
  const next = (rows: number, columns: number): T => weights.subarray(end, end += rows * columns);
  return {
    tokens: next(VOCABULARY, WIDTH),
    positions: next(CONTEXT, WIDTH),
    layers: Array.from({ length: LAYERS }, () => ({
      qkv: next(WIDTH, 3 * WIDTH),
      mix: next(WIDTH, WIDTH),
      up: next(WIDTH, HIDDEN),
      down: next(HIDDEN, WIDTH),
    })),
    head: next(WIDTH, VOCABULARY),
  };
}

export function cutStage<T>(weights: { subarray(begin: number, end: number): T }): Pick<Layer<T>, "up" | "down">[] {
  const matrix = (index: number): T => weights.subarray(index * WIDTH * HIDDEN, (index + 1) * WIDTH * HIDDEN);
  return Array.from(
    { length: BLOCKS_IN_STAGE },
    (_, block) => ({ up: matrix(2 * block), down: matrix(2 * block + 1) }),
  );
}

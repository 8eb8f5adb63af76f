/** A CUDA call failed. */
export class CudaError extends Error {
  /** Always `"CudaError"`. */
  override readonly name = "CudaError";
  /** CUDA's status code, such as 700 for an illegal address. */
  readonly code: number;

  /** Makes an error for a CUDA status code. */
  constructor(code: number, message: string, options?: ErrorOptions) {
    super(message, options);
    this.code = code;
  }
}

/** CUDA cannot be used here. The message says what was tried and what to do. */
export class CudaUnavailableError extends Error {
  /** Always `"CudaUnavailableError"`. */
  override readonly name = "CudaUnavailableError";
  /** What is missing: `--allow-ffi`, libcudart, a driver that supports it, or the GPU itself. */
  readonly missing: "permission" | "library" | "driver" | "gpu";
  /** The library names and paths that were tried, in order. */
  readonly tried: readonly string[];

  /** Makes an error that names the missing part. */
  constructor(missing: CudaUnavailableError["missing"], message: string, tried: readonly string[] = []) {
    super(message);
    this.missing = missing;
    this.tried = tried;
  }
}

// After one of these the context is lost for the rest of the process.
const STICKY = new Set([226, 700, 702, 710, 714, 715, 716, 717, 718, 719, 721, 810, 911]);

export function isSticky(error: unknown): error is CudaError {
  return error instanceof CudaError && STICKY.has(error.code);
}

export function hasCode(error: unknown, code: number): error is CudaError {
  return error instanceof CudaError && error.code === code;
}

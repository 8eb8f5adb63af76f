import { CudaError } from "./errors.ts";
import type { DriverSymbols, RuntimeSymbols } from "./symbols.ts";

function text(pointer: Deno.PointerValue): string {
  return pointer === null ? "unknown error" : Deno.UnsafePointerView.getCString(pointer);
}

/** The error for a failed libcudart call. Clears CUDA's last error, so that no other library trips over it. */
export function runtimeError(runtime: RuntimeSymbols, call: string, code: number): CudaError {
  runtime.cudaGetLastError();
  const name = text(runtime.cudaGetErrorName(code));
  return new CudaError(code, `${call} failed with ${name} (${code}): ${text(runtime.cudaGetErrorString(code))}`);
}

/** The error for a failed libcuda call. */
export function driverError(driver: DriverSymbols, call: string, code: number, detail = ""): CudaError {
  const [name, meaning] = [driver.cuGetErrorName, driver.cuGetErrorString].map((lookUp) => {
    const out = new BigUint64Array(1);
    lookUp(code, out);
    return text(Deno.UnsafePointer.create(out[0]));
  });
  return new CudaError(code, `${call} failed with ${name} (${code}): ${meaning}${detail && `\n${detail}`}`);
}

import { existsSync } from "node:fs";
import { delimiter } from "node:path";
import { runtimeCandidates } from "../../ffi/search.ts";

/** CUDA installations to test against. GPUPOOL_TEST_TOOLKITS adds more, separated as in PATH. */
export const TOOLKITS = [
  Deno.env.get("CUDA_HOME") ?? Deno.env.get("CUDA_PATH") ?? "/usr/local/cuda",
  ...Deno.env.get("GPUPOOL_TEST_TOOLKITS")?.split(delimiter) ?? [],
].filter((root) => existsSync(root));

export function findProgram(name) {
  return (Deno.env.get("PATH") ?? "").split(delimiter).map((dir) => `${dir}/${name}`).find((path) => existsSync(path));
}

/** cuBLAS lives wherever libcudart may, but for its folder in older wheels. */
export function findCublas() {
  const host = { windows: false, variable: (name) => Deno.env.get(name) };
  return runtimeCandidates(host, 13).flatMap(({ paths }) => paths)
    .map((path) => path.replace("libcudart", "libcublas").replace("cuda_runtime", "cublas"))
    .find((path) => {
      try {
        return Deno.dlopen(path, {});
      } catch {
        return false;
      }
    });
}

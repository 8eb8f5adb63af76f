import { existsSync, realpathSync } from "node:fs";
import { delimiter } from "node:path";
import { runtimeCandidates } from "../../ffi/search.ts";

/** CUDA installations to test against. GPUPOOL_TEST_TOOLKITS adds more, separated as in PATH. */
export const TOOLKITS = [
  Deno.env.get("CUDA_HOME") ?? Deno.env.get("CUDA_PATH") ?? "/usr/local/cuda",
  ...Deno.env.get("GPUPOOL_TEST_TOOLKITS")?.split(delimiter) ?? [],
].filter((root) => existsSync(root));

/** The toolkits' folders that have a header. */
export function headerFolders(header) {
  const folders = TOOLKITS.flatMap((root) => [`${root}/include`, `${root}/targets/x86_64-linux/include`]);
  return [...new Set(folders.filter((dir) => existsSync(`${dir}/${header}`)).map((dir) => realpathSync(dir)))];
}

export function findProgram(name) {
  return (Deno.env.get("PATH") ?? "").split(delimiter).map((dir) => `${dir}/${name}`).find((path) => existsSync(path));
}

function loads(path) {
  try {
    return Deno.dlopen(path, {});
  } catch {
    return false;
  }
}

const runtimePaths = () =>
  runtimeCandidates({ windows: false, variable: (name) => Deno.env.get(name) }, 13).flatMap(({ paths }) => paths);

/** cuBLAS lives wherever libcudart may, but for its folder in older wheels. */
export function findCublas() {
  return runtimePaths().map((path) => path.replace("libcudart", "libcublas").replace("cuda_runtime", "cublas")).find(
    loads,
  );
}

/** So does NCCL, which has a folder of its own in every wheel. */
export function findNccl() {
  const paths = runtimePaths().map((path) =>
    path.replace(/libcudart.*/, "libnccl.so.2").replace(/cuda_runtime|cu13/, "nccl")
  );
  return ["libnccl.so.2", ...new Set(paths)].find(loads);
}

/** A Python that has some packages: the one on the path, or else a toolkit's. */
export function pythonWith(...packages) {
  const args = ["-c", `import importlib.util as u; assert all(map(u.find_spec, ${JSON.stringify(packages)}))`];
  return [findProgram("python3"), ...TOOLKITS.map((root) => `${root}/bin/python3`)]
    .find((path) => path && existsSync(path) && new Deno.Command(path, { args }).outputSync().success);
}

export function hasTorch() {
  return pythonWith("torch") !== undefined;
}

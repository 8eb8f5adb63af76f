// From CUDA C++ to a loaded module.
import { C } from "../../ffi/constants.ts";
import { CudaError, CudaUnavailableError } from "../../ffi/errors.ts";
import { formatVersion } from "../../ffi/load.ts";
import { loadNvrtc, type Nvrtc } from "../../ffi/nvrtc.ts";
import { folderOf } from "../../ffi/search.ts";
import { checkOptions, checkString, show } from "../util/check.ts";
import type { CompileOptions, Module } from "./api.ts";
import type { Context } from "./context.ts";
import { type ModuleImage, readImage } from "./image.ts";
import { GpuModule } from "./module.ts";
import type { Streams } from "./stream.ts";

/** What a simulated device loads if it has no compiler. As with a cubin, any kernel that has a twin is taken to be there. */
const UNCHECKED: ModuleImage = { bytes: new Uint8Array(), binary: true, kernels: undefined };

function checkText(what: string, value: unknown): string {
  const text = checkString(what, value);
  const at = text.indexOf("\0");
  if (at >= 0) {
    throw new RangeError(`${what} has a NUL character at index ${at}, where the compiler would stop reading`);
  }
  return text;
}

/** Machine code where NVRTC knows the GPU, since a driver refuses PTX that is newer than itself. Otherwise PTX. */
export function architectureOption(
  { architectures, version }: Pick<Nvrtc, "architectures" | "version">,
  gpu: number,
): string {
  if (architectures.includes(gpu)) return `--gpu-architecture=sm_${gpu}`;
  const older = architectures.findLast((architecture) => architecture < gpu);
  if (older !== undefined) return `--gpu-architecture=compute_${older}`;
  const message = `NVRTC ${
    formatVersion(version)
  } cannot compile for this GPU (sm_${gpu}). Give an older one in GPUPOOL_NVRTC.`;
  throw new CudaUnavailableError("library", message);
}

/**
 * Where a toolkit, conda and the wheels keep headers such as cuda_fp16.h. CUDA 12 has a wheel for each part, side by
 * side, and CUDA 13 has libcu++ one folder further down.
 */
function includeFolders({ path }: Nvrtc): string[] {
  const root = `${folderOf(path) || "/usr/local/cuda/lib64/"}..`;
  const target = Deno.build.arch === "aarch64" ? "sbsa-linux" : "x86_64-linux";
  const toolkit = [`${root}/include`, `${root}/targets/${target}/include`];
  const wheels = ["cuda_runtime", "cuda_cccl", "cuda_nvcc"].map((wheel) => `${root}/../${wheel}/include`);
  return [...toolkit.flatMap((folder) => [folder, `${folder}/cccl`]), ...wheels];
}

/** Undefined for a simulated device that cannot load it, which must work with no CUDA and no permission. */
function compilerFor({ driver }: Context): Nvrtc | undefined {
  try {
    return loadNvrtc(driver.cuda);
  } catch (error) {
    if (driver.simulated && error instanceof CudaUnavailableError) return undefined;
    throw error;
  }
}

async function build(context: Context, source: string, name: string, given: readonly string[]): Promise<ModuleImage> {
  const nvrtc = compilerFor(context);
  if (nvrtc === undefined) return UNCHECKED;
  const options = [...given, ...includeFolders(nvrtc).map((folder) => `--include-path=${folder}`)];
  if (!given.some((option) => /^(-arch|--gpu-architecture)\b/.test(option))) {
    options.push(architectureOption(nvrtc, context.driver.properties(context.ordinal).computeCapability));
  }
  const { log, ptx, cubin } = await nvrtc.compile(source, name, options);
  if (ptx.length + cubin.length === 0) {
    if (log !== "") throw new CudaError(C.cudaErrorInvalidSource, `Cannot compile ${name}:\n${log}`);
    throw new RangeError(`With the options ${show(given)}, NVRTC gives neither PTX nor a cubin of ${name}`);
  }
  // Only the PTX tells each kernel's parameters.
  const text = readImage(ptx);
  return cubin.length === 0 ? text : { ...readImage(cubin), kernels: text.kernels };
}

export async function compile(streams: Streams, source: string, settings: CompileOptions): Promise<Module> {
  checkOptions("compile()", settings, ["name", "options"]);
  const { name = "kernel.cu", options = [] } = settings;
  if (!Array.isArray(options)) throw new TypeError(`options must be a list such as ["-DN=4"], not ${show(options)}`);
  const flags = options.map((option) => checkText("A compiler option", option));
  streams.context.checkHealthy();
  return new GpuModule(
    streams,
    await build(streams.context, checkText("The source", source), checkText("name", name), flags),
  );
}

import { C } from "./constants.ts";
import { searchVariable } from "./environment.ts";
import { CudaUnavailableError } from "./errors.ts";
import { type Candidate, driverPaths, givenCandidates, type Host, runtimeCandidates } from "./search.ts";
import { driverError, runtimeError } from "./status.ts";
import { DRIVER_SYMBOLS, type DriverSymbols, RUNTIME_SYMBOLS, type RuntimeSymbols } from "./symbols.ts";

/** The two libraries, loaded and working. Versions are in CUDA's form: 12040 is 12.4. */
export interface Cuda {
  readonly runtime: RuntimeSymbols;
  readonly runtimePath: string;
  readonly runtimeVersion: number;
  readonly driver: DriverSymbols;
  readonly driverPath: string;
  readonly driverVersion: number;
  readonly deviceCount: number;
}

const OLDEST = 11080;
const GET_DRIVER = "Install NVIDIA's driver, 520 or later, and check it with nvidia-smi. In a container, pass " +
  "--gpus all; under WSL, install the driver in Windows.";
const GET_RUNTIME =
  "Install the CUDA toolkit, `conda install cuda-cudart` or `pip install nvidia-cuda-runtime-cu12`, " +
  "or give libcudart's path in GPUPOOL_CUDART or as openDevice(0, { library }).";

// Never closed: calling a symbol of a closed library crashes the process.
const loaded = new Map<string | undefined, Cuda>();

/** Loads CUDA on first use, from `library` or from wherever it is found. */
export function loadCuda(library?: string): Cuda {
  let cuda = loaded.get(library);
  if (cuda === undefined) loaded.set(library, cuda = load(library));
  return cuda;
}

export function formatVersion(version: number): string {
  return `${Math.floor(version / 1000)}.${version % 1000 / 10}`;
}

export const THIS_HOST: Host = { windows: globalThis.Deno?.build.os === "windows", variable: searchVariable };

export function checkPermission(what: string): void {
  if (Deno.permissions.querySync({ name: "ffi" }).state === "granted") return;
  const advice = "Run with --allow-ffi, with no list of paths: Deno allows pointers only under the full grant.";
  throw new CudaUnavailableError("permission", `Cannot load ${what}: the FFI permission is missing. ${advice}`);
}

function load(library: string | undefined): Cuda {
  checkPermission("CUDA");
  const host = THIS_HOST;
  const search = new Search("CUDA");
  const [found] = search.open(driverPaths(host).map((path) => ({ pattern: path, paths: [path] })), DRIVER_SYMBOLS);
  const driverVersion = found === undefined ? Infinity : readInt(found.symbols.cuDriverGetVersion);
  if (driverVersion < OLDEST) {
    throw search.failure("driver", `the driver supports only CUDA ${formatVersion(driverVersion)}`, GET_DRIVER);
  }

  const given = library ?? host.variable("GPUPOOL_CUDART");
  const candidates = given === undefined
    ? runtimeCandidates(host, Math.floor(driverVersion / 1000))
    : givenCandidates(host, given);
  let tooNew = false;
  for (const { path, symbols: runtime } of search.open(candidates, RUNTIME_SYMBOLS)) {
    const count = new Int32Array(1);
    const status = runtime.cudaGetDeviceCount(count);
    const said = status === 0 ? "" : runtimeError(runtime, "cudaGetDeviceCount", status).message;
    search.note(said || "loaded");
    if (found === undefined || status === C.cudaErrorStubLibrary) throw noDriver(search);
    if (status === C.cudaErrorInsufficientDriver) {
      tooNew = true;
      continue;
    }
    if (status === C.cudaErrorNoDevice || (status === 0 && count[0] === 0)) {
      throw search.failure("gpu", "the driver sees no GPU", "Check nvidia-smi and CUDA_VISIBLE_DEVICES.");
    }
    const started = status || found.symbols.cuInit(0);
    if (started !== 0) {
      const cause = said || driverError(found.symbols, "cuInit", started).message;
      throw search.failure("driver", `the driver does not start (${cause})`, GET_DRIVER);
    }
    return {
      runtime,
      runtimePath: path,
      runtimeVersion: readInt(runtime.cudaRuntimeGetVersion),
      driver: found.symbols,
      driverPath: found.path,
      driverVersion,
      deviceCount: count[0],
    };
  }
  if (found === undefined) throw noDriver(search, ` libcudart is missing too. ${GET_RUNTIME}`);
  const supported = `CUDA ${formatVersion(driverVersion)}`;
  if (tooNew) {
    const advice = `Update the driver, or use an older runtime. ${GET_RUNTIME}`;
    throw search.failure("driver", `the driver supports ${supported}, and the libcudart found is newer`, advice);
  }
  const where = given === undefined ? `that the driver (${supported}) supports was found` : `is at ${given}`;
  throw search.failure("library", `no libcudart ${where}`, GET_RUNTIME);
}

function noDriver(search: Search, more = ""): CudaUnavailableError {
  return search.failure("driver", "no NVIDIA driver was found", GET_DRIVER + more);
}

function readInt(get: (out: Int32Array<ArrayBuffer>) => number): number {
  const out = new Int32Array(1);
  get(out);
  return out[0];
}

/** Opens libraries, and remembers what was tried for the error message. */
export class Search {
  readonly #what: string;
  readonly #tried: { pattern: string; note?: string }[] = [];

  constructor(what: string) {
    this.#what = what;
  }

  *open<S extends Deno.ForeignLibraryInterface>(
    candidates: Candidate[],
    symbols: S,
    beforeOpening?: (path: string) => void,
  ): Generator<{ path: string; symbols: Deno.DynamicLibrary<S>["symbols"] }, void> {
    for (const { pattern, paths } of candidates) {
      this.#tried.push({ pattern });
      for (const path of paths) {
        beforeOpening?.(path);
        let library: Deno.DynamicLibrary<S>;
        try {
          library = Deno.dlopen(path, symbols);
        } catch (error) {
          const { message } = error as Error;
          if (!/No such file|could not be found|no such file/.test(message)) this.note(message.split("\n")[0]);
          continue;
        }
        yield { path, symbols: library.symbols };
      }
    }
  }

  /** Says what came of the last candidate. */
  note(text: string): void {
    this.#tried.at(-1)!.note = text;
  }

  failure(missing: CudaUnavailableError["missing"], cause: string, advice: string): CudaUnavailableError {
    const shown = this.#tried.filter(({ note }, index) => index < 12 || note !== undefined);
    const lines = shown.map(({ pattern, note }) => `  ${pattern}${note === undefined ? "" : `: ${note}`}`);
    const hidden = this.#tried.length - shown.length;
    if (hidden > 0) lines.push(`  and ${hidden} more, listed in this error's \`tried\``);
    const message = `Cannot load ${this.#what}: ${cause}.\n${advice}\nTried:\n${lines.join("\n")}`;
    return new CudaUnavailableError(missing, message, this.#tried.map(({ pattern }) => pattern));
  }
}

// NVRTC, NVIDIA's compiler as a library. It needs no GPU and no driver.
import { cString } from "./c_string.ts";
import { checkPermission, formatVersion, Search, THIS_HOST } from "./load.ts";
import { longCall } from "./long_call.ts";
import { hostAddress } from "./pointer.ts";
import { loadResident } from "./resident.ts";
import { besideCandidates, folderOf, givenCandidates, NVRTC, runtimeCandidates } from "./search.ts";

export const NVRTC_SYMBOLS = {
  nvrtcVersion: { parameters: ["buffer", "buffer"], result: "i32" }, // &major, &minor
  nvrtcGetNumSupportedArchs: { parameters: ["buffer"], result: "i32" },
  nvrtcGetSupportedArchs: { parameters: ["buffer"], result: "i32" },
  // &program, source, name, count of headers, headers, their names
  nvrtcCreateProgram: { parameters: ["buffer", "buffer", "buffer", "i32", "buffer", "buffer"], result: "i32" },
  nvrtcDestroyProgram: { parameters: ["buffer"], result: "i32" },
  // It keeps no state in the thread, so it can run on another.
  nvrtcCompileProgram: { parameters: ["u64", "i32", "buffer"], result: "i32", nonblocking: true },
  nvrtcGetProgramLogSize: { parameters: ["u64", "buffer"], result: "i32" },
  nvrtcGetProgramLog: { parameters: ["u64", "buffer"], result: "i32" },
  nvrtcGetPTXSize: { parameters: ["u64", "buffer"], result: "i32" },
  nvrtcGetPTX: { parameters: ["u64", "buffer"], result: "i32" },
  nvrtcGetCUBINSize: { parameters: ["u64", "buffer"], result: "i32" },
  nvrtcGetCUBIN: { parameters: ["u64", "buffer"], result: "i32" },
} as const;

const SYMBOLS = { ...NVRTC_SYMBOLS, compileProgram: { name: "nvrtcCompileProgram", type: "pointer" } } as const;

type Symbols = Deno.DynamicLibrary<typeof SYMBOLS>["symbols"];

const GET_NVRTC = "Install the CUDA toolkit, `conda install cuda-nvrtc` or `pip install nvidia-cuda-nvrtc-cu12`, " +
  "or give its path in GPUPOOL_NVRTC.";

/** If it has failed, it has neither PTX nor a cubin, and its log says why. */
export interface Compilation {
  readonly log: string;
  readonly ptx: Uint8Array;
  /** Empty if the options named a virtual architecture. */
  readonly cubin: Uint8Array;
}

/** The CUDA that compiled code is for, as far as it matters to the search. */
export interface Target {
  readonly runtimePath: string;
  readonly driverVersion: number;
}

/** A C array of strings, in one piece of memory. */
function stringArray(
  texts: readonly string[],
  allocate: (bytes: number) => Uint8Array<ArrayBuffer>,
): Uint8Array<ArrayBuffer> {
  const strings = texts.map(cString);
  const table = 8 * (texts.length + 1);
  const memory = allocate(strings.reduce((bytes, { length }) => bytes + length, table));
  const base = hostAddress(memory);
  const pointers = new DataView(memory.buffer);
  strings.reduce((at, string, i) => {
    memory.set(string, at);
    pointers.setBigUint64(8 * i, base + BigInt(at), true);
    return at + string.length;
  }, table);
  return memory;
}

export class Nvrtc {
  readonly path: string;
  /** In CUDA's form: 12040 is 12.4. */
  readonly version: number;
  /** The compute capabilities that it can compile for, such as 90, from the oldest up. */
  readonly architectures: readonly number[];
  readonly #symbols: Symbols;

  constructor(path: string, symbols: Symbols) {
    const [major, minor, count] = [0, 0, 0].map(() => new Int32Array(1));
    symbols.nvrtcVersion(major, minor);
    symbols.nvrtcGetNumSupportedArchs(count);
    const architectures = new Int32Array(count[0]);
    symbols.nvrtcGetSupportedArchs(architectures);
    this.path = path;
    this.version = 1000 * major[0] + 10 * minor[0];
    this.architectures = [...architectures];
    this.#symbols = symbols;
    if (THIS_HOST.windows || folderOf(path) === "") return;
    // NVRTC asks the loader for this by name alone, which finds it only if it is loaded already or on the system's path.
    const builtins = `${folderOf(path)}libnvrtc-builtins.so.${formatVersion(this.version)}`;
    new Search("NVRTC").open([{ pattern: builtins, paths: [builtins] }], {}).next();
  }

  async compile(source: string, name: string, options: readonly string[]): Promise<Compilation> {
    const nvrtc = this.#symbols;
    const program = new BigUint64Array(1);
    const status = nvrtc.nvrtcCreateProgram(program, cString(source), cString(name), 0, null, null);
    if (status !== 0) throw new Error(`nvrtcCreateProgram failed with status ${status}`);
    const read = (what: "ProgramLog" | "PTX" | "CUBIN"): Uint8Array => {
      const size = new BigUint64Array(1);
      nvrtc[`nvrtcGet${what}Size`](program[0], size);
      const bytes = new Uint8Array(Number(size[0]));
      if (bytes.length > 0) nvrtc[`nvrtcGet${what}`](program[0], bytes);
      return bytes;
    };
    try {
      await this.#run(program[0], options);
      return {
        log: new TextDecoder().decode(read("ProgramLog")).replace(/\s*\0$/, ""),
        ptx: read("PTX").subarray(0, -1),
        cubin: read("CUBIN"),
      };
    } finally {
      nvrtc.nvrtcDestroyProgram(program);
    }
  }

  #run(program: bigint, options: readonly string[]): Promise<unknown> {
    const { nvrtcCompileProgram, compileProgram } = this.#symbols;
    if (THIS_HOST.windows) {
      return nvrtcCompileProgram(program, options.length, stringArray(options, (bytes) => new Uint8Array(bytes)));
    }
    return longCall(compileProgram, (allocate) => [
      program,
      BigInt(options.length),
      hostAddress(stringArray(options, allocate)),
    ]);
  }
}

// Never closed, like libcudart.
const loaded = new Map<Target | undefined, Nvrtc>();

/** Loads NVRTC on first use: from beside the target's libcudart, or from wherever that could have been. */
export function loadNvrtc(target?: Target): Nvrtc {
  if (loaded.has(target)) return loaded.get(target)!;
  checkPermission("NVRTC");
  const search = new Search("NVRTC");
  const given = THIS_HOST.variable("GPUPOOL_NVRTC");
  const newest = Math.floor((target?.driverVersion ?? Infinity) / 1000);
  const candidates = given !== undefined ? givenCandidates(THIS_HOST, given, NVRTC) : [
    ...besideCandidates(THIS_HOST, target?.runtimePath ?? "", newest, NVRTC),
    ...runtimeCandidates(THIS_HOST, newest, NVRTC),
  ];
  const [found] = search.open(candidates, SYMBOLS, (path) => {
    if (Deno.build.os === "linux") loadResident(path, "nvrtcVersion");
  });
  if (found === undefined) {
    throw search.failure("library", given ? `it is not at ${given}` : "it was not found", GET_NVRTC);
  }
  loaded.set(target, new Nvrtc(found.path, found.symbols));
  return loaded.get(target)!;
}

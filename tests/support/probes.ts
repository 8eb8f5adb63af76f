import { PTX } from "./probe.ptx.ts";

export function blendWords(target, source) {
  return target.map((word, i) => Math.imul(31, word) + source[i] + 1);
}

export const PROBE_TWINS = {
  blend(gpu, target, source, count) {
    gpu.write(target, blendWords(gpu.read(target, new Uint32Array(count)), gpu.read(source, new Uint32Array(count))));
  },
  spin() {},
  stamp(gpu, words, count, tag) {
    gpu.write(Number(words), new Uint32Array(count).map((_, i) => tag + i));
  },
  verify(gpu, words, count, tag, _delay, tally) {
    const [wrong, checks] = gpu.read(Number(tally), new Uint32Array(2));
    const bad = gpu.read(words, new Uint32Array(count)).some((word, i) => word !== (tag + i) >>> 0);
    gpu.write(Number(tally), Uint32Array.of(wrong | Number(bad), checks + 1));
  },
  relay(gpu, out, _words, tag) {
    gpu.write(out, Uint32Array.of(tag));
  },
  echo(gpu, out, ...args) {
    gpu.write(
      out,
      Float64Array.of(...args.slice(0, 10).map(Number), Number(args[10] === 0), gpu.grid[1], gpu.block[2]),
    );
  },
};

export const ECHO = ["buffer", "i8", "u8", "i16", "u16", "i32", "u32", "i64", "u64", "f32", "f64", "buffer"];

export function loadProbes(device) {
  const module = device.loadModule(PTX);
  const spin = module.kernel("spin", ["u32"]);
  return {
    module,
    /** Keeps a stream busy: on a GPU for this long, and in simulation until someone waits for it. */
    busy: (stream, milliseconds = 150) => spin.launch({ grid: 1, block: 1, stream }, milliseconds * 1000),
    stamp: module.kernel("stamp", ["buffer", "u32", "u32", "u32"]),
    blend: module.kernel("blend", ["buffer", "const buffer", "u32", "u32"]),
    verify: module.kernel("verify", ["buffer", "u32", "u32", "u32", "u64"]),
    /** Takes a bare address, as another library's kernel would. */
    stampAt: module.kernel("stamp", ["u64", "u32", "u32", "u32"]),
  };
}

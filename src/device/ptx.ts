// Reads what PTX declares of its kernels.

export interface DeclaredKernel {
  /** Its parameters' sizes, or undefined if it has a parameter of another kind. */
  readonly sizes: number[] | undefined;
  /** The most threads in a block, from `.maxntid`, and the one shape that it allows, from `.reqntid`. */
  readonly mostThreads: number;
  readonly block: readonly number[] | undefined;
  readonly staticSharedBytes: number;
}

export type DeclaredKernels = ReadonlyMap<string, DeclaredKernel>;

/** A kernel's name, parameters, directives and body. A compiler ends only a function with a brace at a line's start. */
const ENTRY = /\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)((?:(?!\.entry\b|\n\})[^])*)/g;
/** The name and body of a function that kernels call. */
const FUNCTION = /\.func\s+(?:\([^)]*\)\s*)?([\w$]+)[^{;]*\{((?:(?!\n\})[^])*)/g;
/** A variable's width in bits, name and length. A struct is an array of bytes, such as `.param .align 8 .b8 name[24]`. */
const VARIABLE = String
  .raw`\s+(?:\.align\s+\d+\s+)?\.[bsuf](\d+)\s+(?:\.[\w.]+\s+(?:\d+\s+)?)*([\w$]+)\s*(?:\[(\d*)\])?`;

function variablesIn(text: string, space: "param" | "shared"): { name: string; bytes: number }[] {
  return [...text.matchAll(new RegExp(`\\.${space}${VARIABLE}`, "g"))]
    .map(([, bits, name, length = "1"]) => ({ name, bytes: Number(length) * Number(bits) / 8 }));
}

function dimensions(directives: string, name: string): number[] | undefined {
  const [x, y = 1, z = 1] = directives.match(new RegExp(`\\.${name}\\s+([\\d,\\s]+)`))?.[1].split(",").map(Number) ??
    [];
  return x === undefined ? undefined : [x, y, z];
}

/** The words in a body, and in the functions that it reaches. */
function wordsReached(body: string, functions: ReadonlyMap<string, string>): Set<string> {
  const words = new Set(body.match(/[\w$]+/g));
  for (const word of words) for (const inner of functions.get(word)?.match(/[\w$]+/g) ?? []) words.add(inner);
  return words;
}

/** Undefined if the text is not PTX. */
export function readPtx(source: string): { version: number; kernels: DeclaredKernels } | undefined {
  const text = source.replace(/\/\/.*|\/\*[^]*?\*\//g, "");
  const version = /^\s*\.version\s+([\d.]*)/m.exec(text)?.[1];
  if (version === undefined) return undefined;
  const outside = variablesIn(text.replace(ENTRY, ""), "shared");
  const functions = new Map([...text.matchAll(FUNCTION)].map(([, name, body]) => [name, body]));
  const kernels = new Map<string, DeclaredKernel>();
  for (const [, name, list = "", directives, body] of text.matchAll(ENTRY)) {
    const sizes = variablesIn(list, "param").map(({ bytes }) => bytes);
    const words = wordsReached(outside.length > 0 ? body : "", functions);
    const shared = variablesIn(body, "shared").concat(outside.filter((variable) => words.has(variable.name)));
    kernels.set(name, {
      sizes: sizes.length === list.split(".param").length - 1 ? sizes : undefined,
      mostThreads: dimensions(directives, "maxntid")?.reduce((a, b) => a * b) ?? Infinity,
      block: dimensions(directives, "reqntid"),
      staticSharedBytes: shared.reduce((sum, { bytes }) => sum + bytes, 0),
    });
  }
  return { version: Number(version), kernels };
}

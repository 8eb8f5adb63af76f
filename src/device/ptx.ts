/** Each kernel's parameters' sizes, or undefined for one that has a parameter of another kind. */
export type DeclaredKernels = ReadonlyMap<string, number[] | undefined>;

/** The kernels that PTX declares, or undefined if the text is not PTX. */
export function declaredKernels(source: string): DeclaredKernels | undefined {
  const text = source.replace(/\/\/.*|\/\*[^]*?\*\//g, "");
  if (!/^\s*\.version\s/m.test(text)) return undefined;
  const kernels = new Map<string, number[] | undefined>();
  for (const [, name, list = ""] of text.matchAll(/\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?/g)) {
    // A struct is an array of bytes, such as `.param .align 8 .b8 name[24]`.
    const sizes = [...list.matchAll(/\.param\s+(?:\.align\s+\d+\s+)?\.[bsuf](\d+)[^,[]*(?:\[(\d+)\])?/g)]
      .map(([, bits, length = 1]) => Number(length) * Number(bits) / 8);
    kernels.set(name, sizes.length === list.split(".param").length - 1 ? sizes : undefined);
  }
  return kernels;
}

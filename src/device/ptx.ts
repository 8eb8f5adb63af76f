/** Each kernel's parameters' sizes, or undefined for one that takes a struct. */
export type DeclaredKernels = ReadonlyMap<string, number[] | undefined>;

/** The kernels that PTX declares, or undefined if the text is not PTX. */
export function declaredKernels(source: string): DeclaredKernels | undefined {
  const text = source.replace(/\/\/.*|\/\*[^]*?\*\//g, "");
  if (!/^\s*\.version\s/m.test(text)) return undefined;
  const kernels = new Map<string, number[] | undefined>();
  for (const [, name, list = ""] of text.matchAll(/\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?/g)) {
    const sizes = [...list.matchAll(/\.param\s+\.[bsuf](\d+)/g)].map(([, bits]) => Number(bits) / 8);
    kernels.set(name, list.includes("[") || sizes.length !== list.split(".param").length - 1 ? undefined : sizes);
  }
  return kernels;
}

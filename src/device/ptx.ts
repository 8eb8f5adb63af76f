/** Each kernel's parameters' sizes, or undefined for one that takes a struct. */
export type DeclaredKernels = ReadonlyMap<string, number[] | undefined>;

export function isBinary(image: Uint8Array): boolean {
  return (image[0] === 0x7f && image[1] === 0x45) || (image[0] === 0x50 && image[1] === 0xed);
}

/** The kernels that PTX declares, or undefined if the image is not PTX. */
export function declaredKernels(image: Uint8Array): DeclaredKernels | undefined {
  const text = isBinary(image) ? "" : new TextDecoder("latin1").decode(image).replace(/\/\/.*|\/\*[^]*?\*\//g, "");
  if (!/^\s*\.version\s/m.test(text)) return undefined;
  const kernels = new Map<string, number[] | undefined>();
  for (const [, name, list = ""] of text.matchAll(/\.entry\s+([\w$]+)\s*(?:\(([^)]*)\))?/g)) {
    const sizes = [...list.matchAll(/\.param\s+\.[bsuf](\d+)/g)].map(([, bits]) => Number(bits) / 8);
    kernels.set(name, list.includes("[") || sizes.length !== list.split(".param").length - 1 ? undefined : sizes);
  }
  return kernels;
}

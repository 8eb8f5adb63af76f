// Rearranges a column of numbers so that gzip packs it several times smaller: all its first bytes, then all its second
// bytes and so on, each as its difference from the one before.

/** `width` is the bytes of one number. */
export function toPlanes(bytes: Uint8Array, width: number): Uint8Array {
  const planes = new Uint8Array(bytes.length);
  let to = 0;
  for (let plane = 0; plane < width; plane++) {
    for (let at = plane; at < bytes.length; at += width) {
      planes[to++] = bytes[at] - (at < width ? 0 : bytes[at - width]);
    }
  }
  return planes;
}

export function fromPlanes(planes: Uint8Array, width: number): Uint8Array<ArrayBuffer> {
  const bytes = new Uint8Array(planes.length);
  let from = 0;
  for (let plane = 0; plane < width; plane++) {
    for (let at = plane; at < bytes.length; at += width) {
      bytes[at] = planes[from++] + (at < width ? 0 : bytes[at - width]);
    }
  }
  return bytes;
}

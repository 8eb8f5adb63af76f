// Rearranges a column of numbers so that gzip packs it several times smaller: all its first bytes, then all its second
// bytes and so on, each as its difference from the one before.

/** `width` is the bytes of one number. */
export function toPlanes(bytes: Uint8Array, width: number): Uint8Array {
  const planes = new Uint8Array(bytes.length);
  for (let plane = 0, to = 0; plane < width; plane++) {
    for (let from = plane, last = 0; from < bytes.length; last = bytes[from], from += width) {
      planes[to++] = bytes[from] - last;
    }
  }
  return planes;
}

export function fromPlanes(planes: Uint8Array, width: number): Uint8Array<ArrayBuffer> {
  const bytes = new Uint8Array(planes.length);
  for (let plane = 0, from = 0; plane < width; plane++) {
    for (let to = plane, byte = 0; to < bytes.length; to += width) bytes[to] = byte = (byte + planes[from++]) & 255;
  }
  return bytes;
}

import assert from "node:assert/strict";
import { Buffer } from "node:buffer";
import { SLOT_BYTES } from "../../src/storage/files/chunks.ts";

/** Bytes with no period, so that a chunk in the wrong place shows. */
export function noise(bytes, seed = 1) {
  const words = new Uint32Array(Math.ceil(bytes / 4));
  for (let i = 0; i < words.length; i++) words[i] = Math.imul(i + seed * 7919, 0x9e3779b1) ^ i >>> 7;
  return new Uint8Array(words.buffer, 0, bytes);
}

export function assertSameBytes(actual, expected, what = "The bytes") {
  assert.ok(Buffer.compare(actual, expected) === 0, `${what} differ`);
}

/** A safetensors file with any header, given as an object, as text or as bytes. */
export function rawSafetensors(header, data = new Uint8Array()) {
  const text = header instanceof Uint8Array
    ? header
    : Buffer.from(typeof header === "string" ? header : JSON.stringify(header));
  return Buffer.concat([new Uint8Array(BigUint64Array.of(BigInt(text.length)).buffer), text, data]);
}

/** A safetensors file of U8 tensors, from their bytes by name. */
export function safetensorsOf(tensors) {
  let at = 0;
  const entries = Object.entries(tensors)
    .map(([name, { length }]) => [name, { dtype: "U8", shape: [length], data_offsets: [at, at += length] }]);
  return rawSafetensors(Object.fromEntries(entries), Buffer.concat(Object.values(tensors)));
}

/** Makes the next read of a whole chunk wait for `delay()`, unless the result is disposed of first. */
export function delayFirstChunk(delay) {
  const { read } = Deno.FsFile.prototype;
  const restore = () => Deno.FsFile.prototype.read = read;
  Deno.FsFile.prototype.read = async function (into) {
    if (into.length === SLOT_BYTES) {
      restore();
      await delay();
    }
    return await read.call(this, into);
  };
  return { [Symbol.dispose]: restore };
}

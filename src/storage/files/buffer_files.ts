// A buffer's `writeFromFile` and `readToFile`.
import { checkInteger, checkOptions } from "../../util/check.ts";
import type { ReadToFileOptions, WriteFromFileOptions } from "../api.ts";
import { checkRange, RANGE_OPTIONS } from "../bounds.ts";
import type { SlotPool } from "../copies.ts";
import type { View } from "../view.ts";
import { Claim } from "./claim.ts";
import { download } from "./download.ts";
import { checkPath, findFile, quote } from "./file.ts";
import { checkProgressOptions } from "./transfer.ts";
import { upload } from "./upload.ts";

const OPTIONS = [...RANGE_OPTIONS, "signal", "onProgress"];

function claimRange(call: string, view: View, options: ReadToFileOptions, writes: boolean): Claim {
  const { offset = 0, byteLength, stream } = options;
  const bytes = checkRange(writes ? "write" : "read", view.bytes, offset, byteLength);
  view.storage.stream.resolve(stream);
  checkProgressOptions(options);
  return new Claim(call, view, offset, bytes, writes);
}

export async function writeFromFile(
  view: View,
  slots: SlotPool,
  path: string | URL,
  options: WriteFromFileOptions,
): Promise<void> {
  checkOptions("writeFromFile()", options, ["fileOffset", ...OPTIONS]);
  checkPath(path);
  const settings = { ...options };
  const fileOffset = checkInteger("fileOffset", settings.fileOffset ?? 0);
  using claim = claimRange("writeFromFile()", view, settings, true);
  const { bytes } = claim.view;
  const source = await findFile(path);
  if (fileOffset + bytes > source.info.size) {
    throw new RangeError(
      `Cannot read ${bytes} bytes at fileOffset ${fileOffset}: ${quote(path)} has ${source.info.size} bytes`,
    );
  }
  claim.view.checkLive();
  await upload(slots, [{ source, extents: [{ fileOffset, bytes, view: () => claim.view }] }], settings);
}

export async function readToFile(
  view: View,
  slots: SlotPool,
  path: string | URL,
  options: ReadToFileOptions,
): Promise<void> {
  checkOptions("readToFile()", options, OPTIONS);
  checkPath(path);
  using claim = claimRange("readToFile()", view, options, false);
  const extent = { fileOffset: 0, bytes: claim.view.bytes, view: () => claim.view };
  await download(slots, { path, extents: [extent] }, { ...options });
}

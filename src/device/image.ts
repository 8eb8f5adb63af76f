import { show } from "../util/check.ts";
import { type DeclaredKernels, readPtx } from "./ptx.ts";

const ELF_MAGIC = 0x464c457f;
const FATBIN_MAGIC = 0xba55ed50;

export interface ModuleImage {
  /** With the NUL that PTX must end in. */
  readonly bytes: Uint8Array<ArrayBuffer>;
  /** Whether it is a cubin or a fatbin. */
  readonly binary: boolean;
  /** Only PTX tells these two. */
  readonly ptxVersion?: number;
  readonly kernels: DeclaredKernels | undefined;
}

/** CUDA takes no length, so a cut-off binary is refused here. */
export function readImage(image: unknown): ModuleImage {
  const bytes = typeof image === "string" ? new TextEncoder().encode(image) : image;
  if (!(bytes instanceof Uint8Array)) {
    throw new TypeError(`A module image must be PTX text or a Uint8Array, not ${show(image)}`);
  }
  const copy = new Uint8Array(Math.max(bytes.length + 1, 64));
  copy.set(bytes);
  const declared = binaryLength(new DataView(copy.buffer));
  const binary = declared !== undefined;
  if (binary && declared > bytes.length) {
    throw new RangeError(`The module image is cut off: it has ${bytes.length} of its ${declared} bytes`);
  }
  const ptx = binary ? undefined : readPtx(new TextDecoder("latin1").decode(bytes));
  return { bytes: copy, binary, kernels: ptx?.kernels, ptxVersion: ptx?.version };
}

function binaryLength(header: DataView): number | undefined {
  const u16 = (at: number) => header.getUint16(at, true);
  const u64 = (at: number) => Number(header.getBigUint64(at, true));
  const magic = header.getUint32(0, true);
  if (magic === FATBIN_MAGIC) return Math.max(16, u16(6) + u64(8));
  // The ends of the program and section header tables.
  if (magic === ELF_MAGIC) return Math.max(64, u64(32) + u16(54) * u16(56), u64(40) + u16(58) * u16(60));
}

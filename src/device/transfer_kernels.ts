// Copies and fills as kernels, where CUDA's own calls will not do. They are PTX 7.0 for sm_50, which every supported
// driver compiles for its GPU. Each block of threads takes one row: 16 bytes to a thread if it is aligned, or else one.
import { KiB } from "../util/size.ts";
import { type Driver, type DriverKernel, type Handle, SLOT_BYTES } from "./driver.ts";
import { readImage } from "./image.ts";

/** A row of the table for `copyRanges`: the target's address, the source's and the length, as 64-bit numbers. */
export const ROW_BYTES = 24;
/** A longer range is cut into rows of this size, so that all of the GPU works on it. */
export const MOST_ROW_BYTES = 64 * KiB;
const THREADS = 256;

const START = `
  .reg .pred %done, %test;
  .reg .u32 %block, %thread, %word, %a, %b, %c, %d;
  .reg .u64 %row, %to, %from, %bytes, %at, %x, %y;
  mov.u32 %block, %ctaid.x;
  mov.u32 %thread, %tid.x;
  cvt.u64.u32 %at, %thread;`;

/** Each read of the table crosses the bus, so three threads do it for the whole block. */
const ROW_FROM_TABLE = `
  .shared .align 8 .b8 row[${ROW_BYTES}];
  ld.param.u64 %row, [table];
  mad.wide.u32 %row, %block, ${ROW_BYTES}, %row;
  mad.wide.u32 %row, %thread, 8, %row;
  mov.u64 %y, row;
  mad.wide.u32 %y, %thread, 8, %y;
  setp.lt.u32 %test, %thread, 3;
  @%test ld.global.u64 %x, [%row];
  @%test st.shared.u64 [%y], %x;
  bar.sync 0;
  ld.shared.u64 %to, [row];
  ld.shared.u64 %from, [row+8];
  ld.shared.u64 %bytes, [row+16];`;

const ROW_OF_RANGE = `
  ld.param.u64 %to, [target];
  ld.param.u64 %from, [source];
  ld.param.u64 %bytes, [length];
  mul.wide.u32 %row, %block, ${MOST_ROW_BYTES};
  add.u64 %to, %to, %row;
  sub.u64 %bytes, %bytes, %row;
  min.u64 %bytes, %bytes, ${MOST_ROW_BYTES};`;

/** `vector` puts the 16 bytes for offset %at into %a to %d, and `byte` puts one into %a. */
function storeRow(vector: string, byte: string): string {
  return `
  or.b64 %x, %to, %from;
  or.b64 %x, %x, %bytes;
  and.b64 %x, %x, 15;
  setp.ne.u64 %test, %x, 0;
  @%test bra BYTES;
  shl.b64 %at, %at, 4;
VECTORS:
  setp.ge.u64 %done, %at, %bytes;
  @%done ret;
  ${vector}
  add.u64 %y, %to, %at;
  st.global.v4.u32 [%y], {%a, %b, %c, %d};
  add.u64 %at, %at, ${16 * THREADS};
  bra VECTORS;
BYTES:
  setp.ge.u64 %done, %at, %bytes;
  @%done ret;
  ${byte}
  add.u64 %y, %to, %at;
  st.global.u8 [%y], %a;
  add.u64 %at, %at, ${THREADS};
  bra BYTES;`;
}

const COPY_ROW = storeRow(
  "add.u64 %x, %from, %at; ld.global.v4.u32 {%a, %b, %c, %d}, [%x];",
  "add.u64 %x, %from, %at; ld.global.u8 %a, [%x];",
);

const FILL_ROW = storeRow(
  "mov.u32 %a, %word; mov.u32 %b, %word; mov.u32 %c, %word; mov.u32 %d, %word;",
  "and.b32 %b, %thread, 3; shl.b32 %b, %b, 3; shr.u32 %a, %word, %b;",
);

export const TRANSFER_PTX: string = `
.version 7.0
.target sm_50
.address_size 64

.visible .entry copy_ranges(.param .u64 table) {
  ${START}
  ${ROW_FROM_TABLE}
  ${COPY_ROW}
}

.visible .entry copy_range(.param .u64 target, .param .u64 source, .param .u64 length) {
  ${START}
  ${ROW_OF_RANGE}
  add.u64 %from, %from, %row;
  ${COPY_ROW}
}

// Its source is the 32-bit word to repeat.
.visible .entry fill_range(.param .u64 target, .param .u64 source, .param .u64 length) {
  ${START}
  ${ROW_OF_RANGE}
  cvt.u32.u64 %word, %from;
  mov.u64 %from, 0;
  ${FILL_ROW}
}
`;

type Name = "copy_ranges" | "copy_range" | "fill_range";

/** Those kernels in one context. They are small, and stay loaded since graphs may use them. */
export class TransferKernels {
  readonly #driver: Driver;
  readonly #module: Handle;
  readonly #kernels = new Map<Name, DriverKernel>();

  constructor(driver: Driver) {
    this.#driver = driver;
    this.#module = driver.loadModule(readImage(TRANSFER_PTX));
  }

  launch(name: Name, rows: number, stream: Handle, ...values: number[]): void {
    const kernel = this.#kernels.get(name) ?? this.#driver.getKernel(this.#module, name, values.map(() => "u64"));
    this.#kernels.set(name, kernel);
    values.forEach((value, i) => kernel.slots.setBigUint64(i * SLOT_BYTES, BigInt(value), true));
    kernel.launch(Int32Array.of(rows, 1, 1, THREADS, 1, 1, 0), stream);
  }
}

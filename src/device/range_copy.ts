// The kernel behind `copyRanges`. CUDA's own batched copy is no faster than a call for each range.
// It is PTX 7.0 for sm_50, which every supported driver compiles for its GPU.

/** A row of the table: the target's address, the source's and the length, as 64-bit numbers. */
export const ROW_BYTES = 24;
export const THREADS = 256;

/** Each block copies one row of the table: 16 bytes to a thread if all three numbers allow that, and otherwise one. */
export const RANGE_COPY_PTX: string = `
.version 7.0
.target sm_50
.address_size 64

.visible .entry copy_ranges(.param .u64 table)
{
  .reg .pred %done, %unaligned;
  .reg .u32 %block, %thread, %a, %b, %c, %d;
  .reg .u64 %row, %to, %from, %bytes, %at, %x, %y;

  ld.param.u64 %row, [table];
  mov.u32 %block, %ctaid.x;
  mov.u32 %thread, %tid.x;
  mad.wide.u32 %row, %block, ${ROW_BYTES}, %row;
  ld.global.u64 %to, [%row];
  ld.global.u64 %from, [%row+8];
  ld.global.u64 %bytes, [%row+16];
  cvt.u64.u32 %at, %thread;
  or.b64 %x, %to, %from;
  or.b64 %x, %x, %bytes;
  and.b64 %x, %x, 15;
  setp.ne.u64 %unaligned, %x, 0;
  @%unaligned bra BYTES;
  shl.b64 %at, %at, 4;
VECTORS:
  setp.ge.u64 %done, %at, %bytes;
  @%done ret;
  add.u64 %x, %from, %at;
  add.u64 %y, %to, %at;
  ld.global.v4.u32 {%a, %b, %c, %d}, [%x];
  st.global.v4.u32 [%y], {%a, %b, %c, %d};
  add.u64 %at, %at, ${16 * THREADS};
  bra VECTORS;
BYTES:
  setp.ge.u64 %done, %at, %bytes;
  @%done ret;
  add.u64 %x, %from, %at;
  add.u64 %y, %to, %at;
  ld.global.u8 %a, [%x];
  st.global.u8 [%y], %a;
  add.u64 %at, %at, ${THREADS};
  bra BYTES;
}
`;

import { C } from "./constants.ts";

/** Sizes and offsets in bytes. `fields` are 32-bit integers and `bytes` 8-bit ones; the rest stay zero. */
export const LAYOUTS = {
  cudaMemPoolProps: { size: 88, fields: { "allocType": 0, "location.type": 8, "location.id": 12 } },
  CUmemAllocationProp: {
    size: 32,
    fields: { "type": 0, "requestedHandleTypes": 4, "location.type": 8, "location.id": 12 },
    bytes: { "allocFlags.gpuDirectRDMACapable": 25 },
  },
  CUmemAccessDesc: { size: 12, fields: { "location.type": 0, "location.id": 4, "flags": 8 } },
  CUuuid: { size: 16, fields: {} },
  cudaIpcEventHandle_t: { size: 64, fields: {} },
} as const;

export const POOL_MAX_SIZE_AT = 24;

function pack<Field extends string>(
  layout: { size: number; fields: Record<Field, number> },
  values: Record<Field, number>,
): ArrayBuffer {
  const words = new Int32Array(layout.size / 4);
  for (const field in values) words[layout.fields[field] / 4] = values[field];
  return words.buffer;
}

/** `maxSize` must be 0, which means no cap, before CUDA 12.2. Older headers call its bytes reserved. */
export function poolProperties(ordinal: number, maxSize: number): ArrayBuffer {
  const properties = pack(LAYOUTS.cudaMemPoolProps, {
    "allocType": C.cudaMemAllocationTypePinned,
    "location.type": C.cudaMemLocationTypeDevice,
    "location.id": ordinal,
  });
  new DataView(properties).setBigUint64(POOL_MAX_SIZE_AT, BigInt(maxSize), true);
  return properties;
}

/** With `rdma`, a network card can reach the page, as NCCL wants between machines. */
export function pageProperties(ordinal: number, { rdma = false, exportable = false } = {}): ArrayBuffer {
  const layout = LAYOUTS.CUmemAllocationProp;
  const properties = pack(layout, {
    "type": C.CU_MEM_ALLOCATION_TYPE_PINNED,
    "requestedHandleTypes": exportable ? C.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : 0,
    "location.type": C.CU_MEM_LOCATION_TYPE_DEVICE,
    "location.id": ordinal,
  });
  new Uint8Array(properties)[layout.bytes["allocFlags.gpuDirectRDMACapable"]] = Number(rdma);
  return properties;
}

export function accessRights(ordinal: number, readOnly: boolean): ArrayBuffer {
  return pack(LAYOUTS.CUmemAccessDesc, {
    "location.type": C.CU_MEM_LOCATION_TYPE_DEVICE,
    "location.id": ordinal,
    "flags": readOnly ? C.CU_MEM_ACCESS_FLAGS_PROT_READ : C.CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
  });
}

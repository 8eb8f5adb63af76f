import { C } from "./constants.ts";

/** Sizes and field offsets in bytes. Every field that is set here is a 32-bit integer; the rest stay zero. */
export const LAYOUTS = {
  cudaMemPoolProps: { size: 88, fields: { "allocType": 0, "location.type": 8, "location.id": 12 } },
  CUmemAllocationProp: { size: 32, fields: { "type": 0, "location.type": 8, "location.id": 12 } },
  CUmemAccessDesc: { size: 12, fields: { "location.type": 0, "location.id": 4, "flags": 8 } },
} as const;

function pack<Field extends string>(
  layout: { size: number; fields: Record<Field, number> },
  values: Record<Field, number>,
): ArrayBuffer {
  const words = new Int32Array(layout.size / 4);
  for (const field in values) words[layout.fields[field] / 4] = values[field];
  return words.buffer;
}

export function poolProperties(ordinal: number): ArrayBuffer {
  return pack(LAYOUTS.cudaMemPoolProps, {
    "allocType": C.cudaMemAllocationTypePinned,
    "location.type": C.cudaMemLocationTypeDevice,
    "location.id": ordinal,
  });
}

export function pageProperties(ordinal: number): ArrayBuffer {
  return pack(LAYOUTS.CUmemAllocationProp, {
    "type": C.CU_MEM_ALLOCATION_TYPE_PINNED,
    "location.type": C.CU_MEM_LOCATION_TYPE_DEVICE,
    "location.id": ordinal,
  });
}

export function readWriteAccess(ordinal: number): ArrayBuffer {
  return pack(LAYOUTS.CUmemAccessDesc, {
    "location.type": C.CU_MEM_LOCATION_TYPE_DEVICE,
    "location.id": ordinal,
    "flags": C.CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
  });
}

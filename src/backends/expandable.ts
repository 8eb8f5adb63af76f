import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import type { Context } from "../device/context.ts";
import { roundDown } from "../util/size.ts";
import type { PageBackend } from "./backend.ts";

/** CUDA's virtual memory calls: address ranges, and physical pages that can be mapped anywhere in them. */
export function expandableBackend(context: Context, advice = 'use backend: "mempool" or "malloc"'): PageBackend {
  const { ordinal } = context;
  if (!context.supports("pages")) {
    const message = `GPU ${ordinal} or its driver has no virtual memory management; ${advice}`;
    throw new CudaError(C.cudaErrorNotSupported, message);
  }
  const granularity = context.call((driver) => driver.pageGranularity(ordinal));
  return {
    granularity,
    availableBytes: () => roundDown(context.call((driver) => driver.memoryInfo().free), granularity),
    reserveRange: (bytes) => context.call((driver) => driver.reserveRange(bytes)),
    freeRange: (address, bytes) => context.call((driver) => driver.freeRange(address, bytes)),
    createPage: (bytes) => context.call((driver) => driver.createPage(ordinal, bytes)),
    destroyPage: (page) => context.call((driver) => driver.releasePage(page)),
    map: (address, bytes, page) => context.call((driver) => driver.mapPage(address, bytes, page)),
    grantAccess: (address, bytes, readOnly) =>
      context.call((driver) => driver.grantAccess(address, bytes, ordinal, readOnly)),
    unmap: (address, bytes) => context.call((driver) => driver.unmapPage(address, bytes)),
  };
}

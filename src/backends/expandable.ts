import { C } from "../../ffi/constants.ts";
import { CudaError } from "../../ffi/errors.ts";
import type { Context } from "../device/context.ts";
import type { Driver } from "../device/driver.ts";
import { Rollbacks } from "../device/rollbacks.ts";
import { MiB } from "../size.ts";
import type { Backend } from "./backend.ts";

/** Mapping costs the same for any size, and each live buffer may strand part of a page: see docs/backends.md. */
const LARGEST_PAGE = 8 * MiB;
const LEAST_PAGES = 1024;

/** CUDA's virtual memory calls: address ranges, and physical pages that can be mapped anywhere in them. */
export function expandableBackend(context: Context, limit: number): Backend {
  const { ordinal } = context;
  if (!context.call((driver) => driver.supports(ordinal, "pages"))) {
    const message = `GPU ${ordinal} or its driver has no virtual memory management; use backend: "mempool" or "malloc"`;
    throw new CudaError(C.cudaErrorNotSupported, message);
  }
  const room = Math.min(limit, context.call((driver) => driver.memoryInfo().free));
  let bytes = context.call((driver) => driver.pageGranularity(ordinal));
  while (bytes < LARGEST_PAGE && 2 * bytes * LEAST_PAGES <= room) bytes *= 2;

  const rollbacks = new Rollbacks(context);
  function call<T>(action: (driver: Driver) => T): T {
    rollbacks.settle();
    return context.call(action);
  }

  return {
    granularity: bytes,
    releasesInCapture: true,
    streamOrdered: false,
    acquire: (length) => call((driver) => driver.reserveRange(length)),
    release: (address, length) => call((driver) => driver.freeRange(address, length)),
    pager: {
      create: () => call((driver) => driver.createPage(ordinal, bytes)),
      destroy: (page) => call((driver) => driver.releasePage(page)),
      map: (address, page) =>
        call((driver) => {
          driver.mapPage(address, bytes, page);
          rollbacks.attempt(() => driver.grantAccess(address, bytes, ordinal), () => driver.unmapPage(address, bytes));
        }),
      unmap: (address) => call((driver) => driver.unmapPage(address, bytes)),
    },
  };
}

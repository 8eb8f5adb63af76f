// Addresses and handles are declared as u64, since a bigint takes V8's fast call path and a pointer object is slow to
// make. Only symbols with one signature from CUDA 11.8 to 13 are bound; the tests compare each with the headers.

type Call<P> = { readonly parameters: P; readonly result: "i32" };

/** A function that returns a status code. */
function call<const P extends readonly Deno.NativeType[]>(...parameters: P): Call<P> {
  return { parameters, result: "i32" };
}

/** 64 bytes, passed by value. */
const IPC_HANDLE = { struct: ["u64", "u64", "u64", "u64", "u64", "u64", "u64", "u64"] } as const;

/** libcudart. */
export const RUNTIME_SYMBOLS = {
  cudaGetLastError: call(),
  cudaGetErrorName: { parameters: ["i32"], result: "pointer" },
  cudaGetErrorString: { parameters: ["i32"], result: "pointer" },
  cudaRuntimeGetVersion: call("buffer"),
  cudaGetDeviceCount: call("buffer"),
  cudaDeviceSynchronize: call(),
  cudaMemGetInfo: call("buffer", "buffer"), // &free, &total

  cudaMalloc: call("buffer", "u64"), // &address, bytes
  cudaFree: call("u64"),
  cudaHostAlloc: call("buffer", "u64", "u32"), // &address, bytes, flags
  cudaFreeHost: call("u64"),
  cudaHostRegister: call("u64", "u64", "u32"), // address, bytes, flags
  cudaHostUnregister: call("u64"),
  cudaMallocAsync: call("buffer", "u64", "u64"), // &address, bytes, stream
  cudaMallocFromPoolAsync: call("buffer", "u64", "u64", "u64"), // &address, bytes, pool, stream
  cudaFreeAsync: call("u64", "u64"), // address, stream
  cudaDeviceGetDefaultMemPool: call("buffer", "i32"), // &pool, ordinal
  cudaMemPoolCreate: call("buffer", "buffer"), // &pool, properties
  cudaMemPoolDestroy: call("u64"),
  cudaMemPoolTrimTo: call("u64", "u64"), // pool, bytes to keep
  cudaMemPoolSetAttribute: call("u64", "i32", "buffer"), // pool, attribute, &value
  cudaMemPoolGetAttribute: call("u64", "i32", "buffer"),

  cudaMemcpyAsync: call("u64", "u64", "u64", "i32", "u64"), // to, from, bytes, kind, stream
  upload: { name: "cudaMemcpyAsync", ...call("u64", "buffer", "u64", "i32", "u64") },
  download: { name: "cudaMemcpyAsync", ...call("buffer", "u64", "u64", "i32", "u64") },
  cudaMemcpyPeerAsync: call("u64", "i32", "u64", "i32", "u64", "u64"), // to, ordinal, from, ordinal, bytes, stream
  cudaMemsetAsync: call("u64", "i32", "u64", "u64"), // address, byte, bytes, stream

  cudaStreamCreateWithFlags: call("buffer", "u32"),
  cudaStreamDestroy: call("u64"),
  cudaStreamQuery: call("u64"),
  cudaStreamSynchronize: call("u64"),
  cudaStreamWaitEvent: call("u64", "u64", "u32"), // stream, event, flags
  cudaStreamGetFlags: call("u64", "buffer"),
  cudaEventCreateWithFlags: call("buffer", "u32"),
  cudaEventDestroy: call("u64"),
  cudaEventRecord: call("u64", "u64"), // event, stream
  cudaEventQuery: call("u64"),
  cudaEventSynchronize: call("u64"),
  cudaEventElapsedTime: call("buffer", "u64", "u64"), // &milliseconds, start, end
  cudaIpcGetEventHandle: call("buffer", "u64"), // &handle, event
  cudaIpcOpenEventHandle: call("buffer", IPC_HANDLE), // &event, handle

  cudaStreamBeginCapture: call("u64", "i32"), // stream, mode
  cudaStreamIsCapturing: call("u64", "buffer"), // stream, &status
  cudaStreamEndCapture: call("u64", "buffer"), // stream, &graph
  cudaGraphInstantiateWithFlags: call("buffer", "u64", "u64"), // &executable, graph, flags
  // &node, graph, dependencies, their number, to, from, bytes, kind
  cudaGraphAddMemcpyNode1D: call("buffer", "u64", "buffer", "u64", "u64", "u64", "u64", "i32"),
  cudaGraphLaunch: call("u64", "u64"), // executable, stream
  cudaGraphDestroy: call("u64"),
  cudaGraphExecDestroy: call("u64"),
} as const;

/** libcuda, for what the runtime lacks: contexts, modules and virtual memory. */
export const DRIVER_SYMBOLS = {
  cuInit: call("u32"),
  cuDriverGetVersion: call("buffer"),
  cuGetErrorName: call("i32", "buffer"),
  cuGetErrorString: call("i32", "buffer"),
  cuDeviceGet: call("buffer", "i32"), // &device, ordinal
  cuDeviceGetName: call("buffer", "i32", "i32"), // text, length, device
  cuDeviceGetUuid_v2: call("buffer", "i32"), // &uuid, device
  cuDeviceGetAttribute: call("buffer", "i32", "i32"), // &value, attribute, device
  cuDevicePrimaryCtxRetain: call("buffer", "i32"),
  cuCtxGetCurrent: call("buffer"),
  cuCtxSetCurrent: call("u64"),
  cuThreadExchangeStreamCaptureMode: call("buffer"),
  cuStreamGetCtx: call("u64", "buffer"),
  cuStreamGetId: { ...call("u64", "buffer"), optional: true }, // from CUDA 12.0

  cuModuleLoadDataEx: call("buffer", "buffer", "u32", "buffer", "buffer"), // &module, image, count, options, values
  cuModuleUnload: call("u64"),
  cuModuleGetFunction: call("buffer", "u64", "buffer"), // &function, module, name
  cuFuncGetAttribute: call("buffer", "i32", "u64"), // &value, attribute, function
  cuFuncSetAttribute: call("u64", "i32", "i32"), // function, attribute, value
  // stream, &status, &id, &graph, &nodes, &count
  cuStreamGetCaptureInfo_v2: call("u64", "buffer", "buffer", "buffer", "buffer", "buffer"),
  cuGraphGetEdges: call("u64", "buffer", "buffer", "buffer"), // graph, from, to, &count
  cuGraphGetEdges_v2: { ...call("u64", "buffer", "buffer", "buffer", "buffer"), optional: true }, // from 12.3, with data
  cuGraphAddDependencies: call("u64", "buffer", "buffer", "u64"), // graph, from, to, count
  cuFuncGetParamInfo: { ...call("u64", "u64", "buffer", "buffer"), optional: true }, // from 12.4: index, &offset, &size
  // function, grid, block, shared bytes, stream, argument pointers, extra
  cuLaunchKernel: call("u64", "u32", "u32", "u32", "u32", "u32", "u32", "u32", "u64", "u64", "u64"),

  cuMemGetAllocationGranularity: call("buffer", "buffer", "i32"), // &bytes, properties, option
  cuMemAddressReserve: call("buffer", "u64", "u64", "u64", "u64"), // &address, bytes, alignment, hint, flags
  cuMemAddressFree: call("u64", "u64"),
  cuMemCreate: call("buffer", "u64", "buffer", "u64"), // &page, bytes, properties, flags
  cuMemRelease: call("u64"),
  cuMemMap: call("u64", "u64", "u64", "u64", "u64"), // address, bytes, offset, page, flags
  cuMemUnmap: call("u64", "u64"),
  cuMemSetAccess: call("u64", "u64", "buffer", "u64"), // address, bytes, descriptors, count
  cuMemExportToShareableHandle: call("buffer", "u64", "i32", "u64"), // &descriptor, page, type, flags
  cuMemImportFromShareableHandle: call("buffer", "u64", "i32"), // &page, descriptor, type
  cuPointerGetAttribute: call("buffer", "i32", "u64"), // &value, attribute, address
} as const;

export type RuntimeSymbols = Deno.DynamicLibrary<typeof RUNTIME_SYMBOLS>["symbols"];
export type DriverSymbols = Deno.DynamicLibrary<typeof DRIVER_SYMBOLS>["symbols"];

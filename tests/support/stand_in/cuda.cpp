// Stands in for libcuda and libcudart where there is no GPU, so that the real bindings, sockets, processes and Workers
// can be tested. It proves nothing about CUDA: all work runs at once, on the host.
//
// GPU memory is files in the folder STAND_IN_MEMORY. Each is locked for as long as any process has a descriptor or a
// mapping of it, so the kernel itself says how much is in use.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dirent.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>

using namespace std;

namespace kernels {
#undef __global__
#define __global__
struct { unsigned x; } thread_local blockIdx, blockDim, threadIdx;
#include "../../../examples/data_parallel/model.cu"
#include "../affine.cu"
}  // namespace kernels

namespace {
constexpr size_t TOTAL = size_t(2) << 30, PAGE = 2 << 20;
using Launcher = function<void(void**)>;
struct Page { int file; bool exportable; };
struct Event { double milliseconds; int owner; };

thread_local CUcontext current;
atomic<int> captures, names;
mutex guard;
map<size_t, pair<size_t, int>> mappings;

template <class... Parameters> Launcher launcher(void (*kernel)(Parameters...)) {
  return [kernel](void** values) {
    [&]<size_t... i>(index_sequence<i...>) { kernel(*static_cast<Parameters*>(values[i])...); }
    (index_sequence_for<Parameters...>{});
  };
}

#define KERNEL(name) {#name, launcher(kernels::name)}
map<string, Launcher> launchers = {KERNEL(activate), KERNEL(compare), KERNEL(differentiate), KERNEL(descend), KERNEL(affine)};

string folder() { return getenv("STAND_IN_MEMORY") + string("/"); }

size_t used() {
  size_t bytes = 0;
  DIR* listing = opendir(folder().c_str());
  while (dirent* entry = readdir(listing)) {
    const int file = entry->d_name[0] == '.' ? -1 : open((folder() + entry->d_name).c_str(), O_RDONLY | O_CLOEXEC);
    if (file < 0) continue;
    if (flock(file, LOCK_EX | LOCK_NB) == 0) unlink((folder() + entry->d_name).c_str());
    else bytes += lseek(file, 0, SEEK_END);
    close(file);
  }
  closedir(listing);
  return bytes;
}

// New memory has old bytes at both ends.
int newMemory(size_t bytes) {
  if (used() + bytes > TOTAL) return -1;
  const string name = to_string(getpid()) + "-" + to_string(names++), hidden = folder() + "." + name;
  const int file = open(hidden.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
  flock(file, LOCK_SH);
  for (size_t at : {size_t(0), bytes - 1}) pwrite(file, "\xab", 1, at);
  rename(hidden.c_str(), (folder() + name).c_str());
  return file;
}

void* place(void* at, size_t bytes, int protection, int file) {
  at = mmap(at, bytes, protection, MAP_SHARED | (at ? MAP_FIXED : 0), file, 0);
  lock_guard lock(guard);
  mappings[size_t(at)] = {bytes, int(size_t(current)) - 1};
  return at;
}

size_t forget(size_t address) {
  lock_guard lock(guard);
  return mappings.extract(address).mapped().first;
}

template <class Handle> int fresh(Handle* handle) { return *handle = Handle(new char), 0; }
}  // namespace

#define DRIVER(name, ...) CUresult name(__VA_ARGS__)
#define RUNTIME(name, ...) cudaError_t name(__VA_ARGS__)
#define RESULT(...) { return CUresult((__VA_ARGS__)); }
#define STATUS(...) { return cudaError_t((__VA_ARGS__)); }

DRIVER(cuDriverGetVersion, int* version) RESULT(*version = 13000, 0)
DRIVER(cuGetErrorName, CUresult, const char** text) RESULT(*text = "stand-in", 0)
DRIVER(cuGetErrorString, CUresult, const char** text) RESULT(*text = "stand-in", 0)
DRIVER(cuDeviceGetCount, int* count) RESULT(*count = 2, 0)
DRIVER(cuDeviceGet, CUdevice* device, int ordinal) RESULT(*device = ordinal, 0)
DRIVER(cuDeviceGetName, char* name, int, CUdevice) RESULT(strcpy(name, "Stand-in"), 0)
CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice device) RESULT(memset(uuid, 0xa0 + device, sizeof *uuid), 0)
DRIVER(cuDeviceGetAttribute, int* value, CUdevice_attribute attribute, CUdevice)
RESULT(*value = attribute == 75 ? 9 : attribute == 76 || attribute == CU_DEVICE_ATTRIBUTE_INTEGRATED ? 0 : 1, 0)
DRIVER(cuDevicePrimaryCtxRetain, CUcontext* context, CUdevice device) RESULT(*context = CUcontext(size_t(device + 1)), 0)
DRIVER(cuCtxGetCurrent, CUcontext* context) RESULT(*context = current, 0)
DRIVER(cuCtxSetCurrent, CUcontext context) RESULT(current = context, 0)
DRIVER(cuCtxSynchronize) RESULT(0)
// NVRTC 13 asks for this, and crashes if the driver has no such function.
DRIVER(cuGetExportTable, const void**, const CUuuid*) RESULT(801)
DRIVER(cuMemsetD8, CUdeviceptr address, unsigned char byte, size_t bytes) RESULT(memset((void*)address, byte, bytes), 0)
DRIVER(cuStreamGetCtx, CUstream, CUcontext* context) RESULT(*context = current, 0)

DRIVER(cuModuleLoadDataEx, CUmodule* module, const void*, unsigned, CUjit_option*, void**) RESULT(fresh(module))
DRIVER(cuModuleGetFunction, CUfunction* function, CUmodule, const char* name)
RESULT(launchers.count(name) ? *function = CUfunction(&launchers[name]), 0 : 500)
DRIVER(cuLaunchKernel, CUfunction function, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
       unsigned, CUstream, void** values, void**) {
  using namespace kernels;
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
    for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) (*reinterpret_cast<Launcher*>(function))(values);
  }
  return CUDA_SUCCESS;
}

DRIVER(cuMemGetAllocationGranularity, size_t* bytes, const CUmemAllocationProp*, CUmemAllocationGranularity_flags)
RESULT(*bytes = PAGE, 0)
DRIVER(cuMemAddressReserve, CUdeviceptr* address, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  const size_t at = size_t(mmap(nullptr, bytes + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  *address = (at + PAGE - 1) / PAGE * PAGE;
  return CUDA_SUCCESS;
}
DRIVER(cuMemAddressFree, CUdeviceptr address, size_t bytes) RESULT(munmap((void*)address, bytes))
DRIVER(cuMemCreate, CUmemGenericAllocationHandle* page, size_t bytes, const CUmemAllocationProp* wanted, unsigned long long) {
  if (!wanted->allocFlags.gpuDirectRDMACapable) return CUDA_ERROR_INVALID_VALUE;
  const int file = newMemory(bytes);
  *page = size_t(new Page{file, wanted->requestedHandleTypes == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR});
  return file < 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}
DRIVER(cuMemRelease, CUmemGenericAllocationHandle page) RESULT(close(exchange(((Page*)page)->file, -1)) ? 1 : 0)
DRIVER(cuMemExportToShareableHandle, void* file, CUmemGenericAllocationHandle page, CUmemAllocationHandleType, unsigned long long)
RESULT(((Page*)page)->exportable ? *(int*)file = dup(((Page*)page)->file), 0 : 1)
DRIVER(cuMemImportFromShareableHandle, CUmemGenericAllocationHandle* page, void* file, CUmemAllocationHandleType)
RESULT(*page = size_t(new Page{fcntl(int(size_t(file)), F_DUPFD_CLOEXEC, 0), false}), 0)
DRIVER(cuMemMap, CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle page, unsigned long long)
RESULT(place((void*)address, bytes, PROT_NONE, ((Page*)page)->file) == MAP_FAILED)
DRIVER(cuMemSetAccess, CUdeviceptr address, size_t bytes, const CUmemAccessDesc* access, size_t)
RESULT(mprotect((void*)address, bytes, access->flags) ? 1 : 0)
DRIVER(cuMemUnmap, CUdeviceptr address, size_t bytes)
RESULT(mmap((void*)address, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0), forget(address) != bytes)
DRIVER(cuPointerGetAttribute, void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  lock_guard lock(guard);
  auto found = mappings.upper_bound(address);
  if (found == mappings.begin() || (--found, address >= found->first + found->second.first)) return CUDA_ERROR_INVALID_VALUE;
  const int ordinal = found->second.second, type = ordinal < 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  *(int*)value = attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? type : ordinal;
  return CUDA_SUCCESS;
}

const char* cudaGetErrorName(cudaError_t) { return "stand-in"; }
const char* cudaGetErrorString(cudaError_t) { return "stand-in"; }
RUNTIME(cudaGetDeviceCount, int* count) STATUS(cuDeviceGetCount(count))
RUNTIME(cudaDeviceSynchronize) STATUS(captures > 0 ? 900 : 0)
RUNTIME(cudaMemGetInfo, size_t* free, size_t* total) STATUS(*free = (*total = TOTAL) - used(), 0)
RUNTIME(cudaMalloc, void** address, size_t bytes) {
  const int file = newMemory(bytes);
  if (file < 0) return cudaErrorMemoryAllocation;
  *address = place(nullptr, bytes, PROT_READ | PROT_WRITE, file);
  return cudaError_t(close(file));
}
RUNTIME(cudaFree, void* address) STATUS(munmap(address, forget(size_t(address))))
RUNTIME(cudaHostAlloc, void** address, size_t bytes, unsigned) {
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  lock_guard lock(guard);
  mappings[size_t(*address)] = {bytes, -1};
  return cudaSuccess;
}
RUNTIME(cudaHostRegister, void* address, size_t bytes, unsigned) {
  lock_guard lock(guard);
  mappings[size_t(address)] = {bytes, -1};
  return cudaSuccess;
}
RUNTIME(cudaHostUnregister, void* address) STATUS(forget(size_t(address)) == 0)
RUNTIME(cudaFreeHost, void* address) STATUS(cudaFree(address))
RUNTIME(cudaMemPoolCreate, cudaMemPool_t* pool, const cudaMemPoolProps*) STATUS(*pool = cudaMemPool_t(new size_t(0)), 0)
RUNTIME(cudaMemPoolGetAttribute, cudaMemPool_t pool, cudaMemPoolAttr, void* value) STATUS(*(size_t*)value = *(size_t*)pool, 0)

namespace { map<void*, pair<size_t*, size_t>> pooled; }
RUNTIME(cudaMallocFromPoolAsync, void** address, size_t bytes, cudaMemPool_t pool, cudaStream_t) {
  if (const cudaError_t status = cudaMalloc(address, bytes)) return status;
  lock_guard lock(guard);
  pooled[*address] = {(size_t*)pool, bytes};
  *(size_t*)pool += bytes;
  return cudaSuccess;
}
RUNTIME(cudaFreeAsync, void* address, cudaStream_t) {
  {
    lock_guard lock(guard);
    const auto [pool, bytes] = pooled.extract(address).mapped();
    *pool -= bytes;
  }
  return cudaFree(address);
}

RUNTIME(cudaMemcpyAsync, void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) STATUS(memcpy(to, from, bytes), 0)
RUNTIME(cudaMemsetAsync, void* address, int byte, size_t bytes, cudaStream_t) STATUS(memset(address, byte, bytes), 0)
RUNTIME(cudaStreamCreateWithFlags, cudaStream_t* stream, unsigned) STATUS(fresh(stream))
RUNTIME(cudaStreamGetFlags, cudaStream_t, unsigned* flags) STATUS(*flags = cudaStreamNonBlocking, 0)
RUNTIME(cudaStreamBeginCapture, cudaStream_t, cudaStreamCaptureMode) STATUS(captures++, 0)
RUNTIME(cudaStreamEndCapture, cudaStream_t, cudaGraph_t* graph) STATUS(captures--, fresh(graph))
RUNTIME(cudaGraphInstantiateWithFlags, cudaGraphExec_t* graph, cudaGraph_t, unsigned long long) STATUS(fresh(graph))

RUNTIME(cudaEventCreateWithFlags, cudaEvent_t* event, unsigned flags)
STATUS(*event = cudaEvent_t(new Event{0, flags & cudaEventInterprocess ? getpid() : 0}), 0)
RUNTIME(cudaEventRecord, cudaEvent_t event, cudaStream_t)
STATUS(((Event*)event)->milliseconds = chrono::steady_clock::now().time_since_epoch() / 1.0ms, 0)
RUNTIME(cudaEventElapsedTime, float* milliseconds, cudaEvent_t start, cudaEvent_t end)
STATUS(*milliseconds = ((Event*)end)->milliseconds - ((Event*)start)->milliseconds, 0)
// The owner goes in the handle's last bytes, so that all of it has to arrive.
RUNTIME(cudaIpcGetEventHandle, cudaIpcEventHandle_t* handle, cudaEvent_t event)
STATUS(memcpy(handle->reserved + 60, &((Event*)event)->owner, 4), ((Event*)event)->owner == 0)
RUNTIME(cudaIpcOpenEventHandle, cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  const int owner = *(int*)(handle.reserved + 60);
  if (owner == getpid() || access(("/proc/" + to_string(owner)).c_str(), F_OK) != 0) return cudaErrorDeviceUninitialized;
  return cudaEventCreateWithFlags(event, 0);
}

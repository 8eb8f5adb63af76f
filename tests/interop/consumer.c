// Another library's side of DLPack, built against the real header.
#include <dlpack/dlpack.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

const char* describe(const DLManagedTensorVersioned* managed) {
  static char text[256];
  const DLTensor* t = &managed->dl_tensor;
  int at = sprintf(text, "v%u flags %lu, device %d:%d, type %d/%d/%d, at %lu,", managed->version.major, managed->flags,
                   t->device.device_type, t->device.device_id, t->dtype.code, t->dtype.bits, t->dtype.lanes,
                   (size_t)t->data + t->byte_offset);
  for (int i = 0; i < t->ndim; i++) at += sprintf(text + at, " %ldx%ld", t->shape[i], t->strides[i]);
  return text;
}

static void* call_deleter(void* managed) {
  ((DLManagedTensorVersioned*)managed)->deleter(managed);
  return NULL;
}

// The caller waits meanwhile, so a deleter that needed its event loop would never return.
void delete_on_another_thread(DLManagedTensorVersioned* managed) {
  pthread_t thread;
  pthread_create(&thread, NULL, call_deleter, managed);
  pthread_join(thread, NULL);
}

static int deletions;

int count_deletions(void) { return deletions; }

static void delete_own(DLManagedTensorVersioned* managed) {
  deletions++;
  free(managed);
}

// Two rows of three bf16, 256 bytes into `data`. With a stride of 0 it has no strides, as before DLPack 1.2.
DLManagedTensorVersioned* produce(size_t data, int device, int64_t row_stride, int read_only) {
  static int64_t shape[] = {2, 3}, strides[] = {0, 1};
  DLManagedTensorVersioned* managed = malloc(sizeof *managed);
  strides[0] = row_stride;
  *managed = (DLManagedTensorVersioned){
      {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, NULL, delete_own, read_only ? DLPACK_FLAG_BITMASK_READ_ONLY : 0,
      {(void*)data, {kDLCUDA, device}, 2, {kDLBfloat, 16, 1}, shape, row_stride ? strides : NULL, 256}};
  return managed;
}

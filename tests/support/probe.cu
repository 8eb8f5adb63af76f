// Kernels that let tests keep a stream busy and catch a wrong byte.

__device__ void pause(unsigned microseconds) {
  unsigned long long start, now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
  do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  while (now - start < 1000ull * microseconds);
}

extern "C" __global__ void spin(unsigned microseconds) {
  pause(microseconds);
}

extern "C" __global__ void stamp(unsigned* words, unsigned count, unsigned tag, unsigned delay) {
  pause(delay);
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) words[i] = tag + i;
}

// Sets tally[0] if a word is wrong, and adds one to tally[1].
extern "C" __global__ void verify(const unsigned* words, unsigned count, unsigned tag, unsigned delay,
                                  unsigned long long tally) {
  pause(delay);
  const unsigned thread = blockIdx.x * blockDim.x + threadIdx.x;
  unsigned wrong = 0;
  for (unsigned i = thread; i < count; i += gridDim.x * blockDim.x) wrong += words[i] != tag + i;
  if (wrong) atomicOr(reinterpret_cast<unsigned*>(tally), 1u);
  if (thread == 0) atomicAdd(reinterpret_cast<unsigned*>(tally) + 1, 1u);
}

// The result depends on both operands, and on the order of the launches.
extern "C" __global__ void blend(unsigned* target, const unsigned* source, unsigned count, unsigned delay) {
  pause(delay);
  for (unsigned i = threadIdx.x; i < count; i += blockDim.x) target[i] = 31 * target[i] + source[i] + 1;
}

extern "C" __global__ void echo(double* out, signed char a, unsigned char b, short c, unsigned short d, int e,
                                unsigned f, long long g, unsigned long long h, float i, double j, const void* nothing) {
  const double values[] = {double(a), double(b), double(c), double(d), double(e), double(f), double(g), double(h),
                           double(i), j, double(nothing == nullptr), double(gridDim.y), double(blockDim.z)};
  for (int n = 0; n < 13; n++) out[n] = values[n];
}

// Passes a tag through 16 KiB of static shared memory and the last of `words` dynamic ones.
extern "C" __global__ void relay(unsigned* out, unsigned words, unsigned tag) {
  __shared__ volatile unsigned fixed[4096];
  extern __shared__ volatile unsigned extra[];
  fixed[tag % 4096] = tag;
  extra[words - 1] = fixed[tag % 4096];
  *out = extra[words - 1];
}

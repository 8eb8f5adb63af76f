// The churn network's kernels. They use only operations that IEEE 754 rounds exactly, with no fused multiply-add, and
// sum in a fixed order, so their results match the CPU twins in twins.ts bit for bit.
#include <cuda_fp16.h>

enum Dtype { F32, F16, BF16 };

// On the device, so that one captured graph serves every step and batch size.
struct Plan {
  unsigned step;
  int rows;
};

// Every tensor kernel ends in these. It works on up to `capacity` rows of the batch, from row `first`.
#define SLICE const Plan* plan, int first, int capacity, int width, int dtype
#define ROWS max(0, min(capacity, plan->rows - first))

// Declares this thread's element `i`, its feature `f`, and the element of the next feature in its row.
#define ELEMENT                                         \
  const int i = blockIdx.x * blockDim.x + threadIdx.x;  \
  if (i >= ROWS * width) return;                        \
  const int f = i % width;                              \
  [[maybe_unused]] const int next = i - f + (f + 1) % width

__device__ float load(const void* tensor, int i, int dtype) {
  if (dtype == F32) return static_cast<const float*>(tensor)[i];
  const unsigned short bits = static_cast<const unsigned short*>(tensor)[i];
  return dtype == F16 ? __half2float(__ushort_as_half(bits)) : __uint_as_float(unsigned(bits) << 16);
}

__device__ void store(void* tensor, int i, int dtype, float value) {
  const unsigned bits = __float_as_uint(value);
  if (dtype == F32) static_cast<float*>(tensor)[i] = value;
  else if (dtype == F16) static_cast<unsigned short*>(tensor)[i] = __half_as_ushort(__float2half_rn(value));
  else static_cast<unsigned short*>(tensor)[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

__device__ unsigned scramble(unsigned value) {
  value = (value ^ value >> 16) * 0x85ebca6bu;
  value = (value ^ value >> 13) * 0xc2b2ae35u;
  return value ^ value >> 16;
}

// In [-1, 1).
__device__ float uniform(unsigned key, unsigned index) {
  return float(scramble(key + index) >> 8) / 8388608.0f - 1.0f;
}

extern "C" __global__ void set_plan(Plan* plan, unsigned step, int rows) {
  *plan = {step, rows};
}

extern "C" __global__ void initialize(float* weights, int count, unsigned seed) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) weights[i] = 0.5f * uniform(scramble(seed), i);
}

// Random inputs, and the function of them that the network has to learn.
extern "C" __global__ void sample(void* x, void* target, unsigned seed, SLICE) {
  ELEMENT;
  const unsigned key = scramble(scramble(seed) + plan->step) + first * width;
  const float own = uniform(key, i), neighbour = uniform(key, next);
  store(x, i, dtype, own);
  store(target, i, dtype, own * fabsf(own) + 0.5f * neighbour + 0.25f);
}

// A layer's weights are three rows: for a feature itself, for the next feature, and the bias.
extern "C" __global__ void affine(void* z, const void* x, const float* weights, SLICE) {
  ELEMENT;
  store(z, i, dtype, weights[f] * load(x, i, dtype) + weights[width + f] * load(x, next, dtype) + weights[2 * width + f]);
}

extern "C" __global__ void activate(void* a, const void* z, SLICE) {
  ELEMENT;
  const float value = load(z, i, dtype);
  store(a, i, dtype, value / (1.0f + fabsf(value)));
}

extern "C" __global__ void add_scaled(void* sum, const void* x, const void* y, float scale, SLICE) {
  ELEMENT;
  store(sum, i, dtype, load(x, i, dtype) + scale * load(y, i, dtype));
}

extern "C" __global__ void activate_backward(void* dz, const void* dy, const void* z, float scale, SLICE) {
  ELEMENT;
  const float spread = 1.0f + fabsf(load(z, i, dtype));
  store(dz, i, dtype, scale * load(dy, i, dtype) / (spread * spread));
}

extern "C" __global__ void affine_backward(void* dx, const void* dy, const void* dz, const float* weights, SLICE) {
  ELEMENT;
  const int before = (f + width - 1) % width;
  const float own = weights[f] * load(dz, i, dtype), carried = weights[width + before] * load(dz, i - f + before, dtype);
  store(dx, i, dtype, load(dy, i, dtype) + own + carried);
}

// The two sums run down the rows in order and carry on from the last slice, so micro-batches change no bit.
extern "C" __global__ void sum_squares(float* sums, const void* error, SLICE) {
  const int f = blockIdx.x * blockDim.x + threadIdx.x, rows = ROWS;
  if (f >= width) return;
  float sum = first == 0 ? 0.0f : sums[f];
  for (int row = 0; row < rows; row++) {
    const float value = load(error, row * width + f, dtype);
    sum += value * value;
  }
  sums[f] = sum;
}

extern "C" __global__ void accumulate(float* gradient, const void* dz, const void* x, SLICE) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x, rows = ROWS;
  if (i >= 3 * width) return;
  const int part = i / width, f = i % width, input = (f + part) % width;
  float sum = first == 0 ? 0.0f : gradient[i];
  if (dtype == F32) {
    // Apart, so that the loads of several rows are in flight at once.
#pragma unroll 16
    for (int row = 0; row < rows; row++) {
      const float factor = load(x, row * width + input, F32);
      sum += load(dz, row * width + f, F32) * (part == 2 ? 1.0f : factor);
    }
  } else {
#pragma unroll 16
    for (int row = 0; row < rows; row++) {
      const float factor = load(x, row * width + input, dtype == F16 ? F16 : BF16);
      sum += load(dz, row * width + f, dtype == F16 ? F16 : BF16) * (part == 2 ? 1.0f : factor);
    }
  }
  gradient[i] = sum;
}

// Gradients are averaged only here, in 32 bits, where they cannot underflow.
extern "C" __global__ void update(float* weights, const float* gradient, int count, float rate, const Plan* plan) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) weights[i] -= rate / float(plan->rows) * gradient[i];
}

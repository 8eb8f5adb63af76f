// A network with one hidden layer. Its weights are HIDDEN rows of INPUTS, and then one for each hidden unit.

constexpr unsigned INPUTS = 16, HIDDEN = 64, FIRST_LAYER = HIDDEN * INPUTS, WEIGHTS = FIRST_LAYER + HIDDEN;

// A sample is its inputs, and then its target.
constexpr unsigned SAMPLE = INPUTS + 1;

extern "C" __global__ void activate(float* hidden, const float* samples, const float* weights, unsigned rows) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x, row = i / HIDDEN, unit = i % HIDDEN;
  if (row >= rows) return;
  float sum = 0;
  for (unsigned k = 0; k < INPUTS; k++) sum += samples[row * SAMPLE + k] * weights[unit * INPUTS + k];
  hidden[i] = sum / (1 + (sum < 0 ? -sum : sum));
}

extern "C" __global__ void compare(float* errors, const float* hidden, const float* samples, const float* weights,
                                   unsigned rows) {
  const unsigned row = blockIdx.x * blockDim.x + threadIdx.x;
  if (row >= rows) return;
  float sum = 0;
  for (unsigned unit = 0; unit < HIDDEN; unit++) sum += hidden[row * HIDDEN + unit] * weights[FIRST_LAYER + unit];
  errors[row] = sum - samples[row * SAMPLE + INPUTS];
}

// Sums over the rows: a gradient for each weight, and after them the loss, so that one all-reduce carries both.
extern "C" __global__ void differentiate(float* gradients, const float* errors, const float* hidden,
                                         const float* samples, const float* weights, unsigned rows) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i > WEIGHTS) return;
  float sum = 0;
  for (unsigned row = 0; row < rows; row++) {
    if (i == WEIGHTS) sum += errors[row] * errors[row];
    else if (i >= FIRST_LAYER) sum += errors[row] * hidden[row * HIDDEN + i - FIRST_LAYER];
    else {
      const float output = hidden[row * HIDDEN + i / INPUTS], rest = 1 - (output < 0 ? -output : output);
      sum += errors[row] * weights[FIRST_LAYER + i / INPUTS] * rest * rest * samples[row * SAMPLE + i % INPUTS];
    }
  }
  gradients[i] = sum;
}

extern "C" __global__ void descend(float* weights, const float* gradients, float rate) {
  const unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < WEIGHTS) weights[i] -= rate * gradients[i];
}

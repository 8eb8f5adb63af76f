// One decode step, in integers. Each kernel runs a block for each sequence in the batch. They are written to be read,
// not to be fast.

// As in model.ts.
constexpr int VOCABULARY = 256, WIDTH = 64, LAYERS = 2, CONTEXT = 1024;

// All that changes from step to step is read from memory, since a graph's arguments are fixed when it is captured.
struct Row {
  int token, position, slot;
};

struct KeyValue {
  int key[WIDTH], value[WIDTH];
};

struct Slot {
  KeyValue at[CONTEXT][LAYERS];
};

// As in kernels.ts.
enum Finish { STORE, RELU, ADD };

// WIDTH threads.
extern "C" __global__ void embed(int* x, const Row* rows, const signed char* tokens, const signed char* positions) {
  const Row row = rows[blockIdx.x];
  const int i = threadIdx.x;
  x[blockIdx.x * WIDTH + i] = tokens[row.token * WIDTH + i] + positions[row.position * WIDTH + i];
}

// Scales a row so that its largest magnitude is 127, which keeps every later sum within 32 bits. WIDTH threads.
extern "C" __global__ void normalize(int* out, const int* x) {
  const int* row = x + blockIdx.x * WIDTH;
  int largest = 1;
  for (int i = 0; i < WIDTH; i++) largest = max(largest, abs(row[i]));
  out[blockIdx.x * WIDTH + threadIdx.x] = row[threadIdx.x] * 127 / largest;
}

// Multiplies a row by a matrix, whose weights count in 256ths. A thread for each output.
extern "C" __global__ void linear(int* out, const int* x, const signed char* matrix, int inputs, int finish) {
  const int outputs = blockDim.x, column = threadIdx.x;
  const int* row = x + blockIdx.x * inputs;
  int sum = 0;
  for (int i = 0; i < inputs; i++) sum += row[i] * matrix[i * outputs + column];
  sum >>= 8;
  int* result = out + blockIdx.x * outputs + column;
  if (finish == ADD) *result += sum;
  else *result = finish == RELU ? max(sum, 0) : sum;
}

// Adds this position's key and value to the cache, and attends to all the positions so far. WIDTH threads.
extern "C" __global__ void attend(int* out, const int* qkv, Slot* cache, const Row* rows, int layer) {
  __shared__ int scores[CONTEXT];
  const Row row = rows[blockIdx.x];
  const int i = threadIdx.x;
  const int* query = qkv + blockIdx.x * 3 * WIDTH;
  Slot& slot = cache[row.slot];

  slot.at[row.position][layer].key[i] = query[WIDTH + i];
  slot.at[row.position][layer].value[i] = query[2 * WIDTH + i];
  __syncthreads();

  for (int p = i; p <= row.position; p += WIDTH) {
    int dot = 0;
    for (int k = 0; k < WIDTH; k++) dot += query[k] * slot.at[p][layer].key[k];
    scores[p] = dot >> 15;
  }
  __syncthreads();

  // A softmax in base 2: each point below the best score halves the share.
  int best = scores[0];
  for (int p = 1; p <= row.position; p++) best = max(best, scores[p]);
  int sum = 0, total = 0;
  for (int p = 0; p <= row.position; p++) {
    const int share = 256 >> min(best - scores[p], 9);
    sum += share * slot.at[p][layer].value[i];
    total += share;
  }
  out[blockIdx.x * WIDTH + i] = sum / total;
}

// Greedy decoding: the lowest token among those with the highest logit. One thread.
extern "C" __global__ void choose(int* tokens, const int* logits) {
  const int* row = logits + blockIdx.x * VOCABULARY;
  int best = 0;
  for (int token = 1; token < VOCABULARY; token++) {
    if (row[token] > row[best]) best = token;
  }
  tokens[blockIdx.x] = best;
}

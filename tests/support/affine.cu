// Takes a struct by value, between two parameters that are not.

struct Affine {
  float scale;
  double offset;
  unsigned char count;
};

extern "C" __global__ void affine(float* values, Affine by, unsigned first) {
  const unsigned i = first + threadIdx.x;
  if (i < by.count) values[i] = values[i] * by.scale + by.offset;
}

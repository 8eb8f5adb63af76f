/** The element types of activations, in the order of `Dtype` in churn.cu. */
export const DTYPES = ["f32", "f16", "bf16"] as const;

export type Dtype = typeof DTYPES[number];

/** plan, first row, row capacity, width, dtype */
const SLICE = ["buffer", "i32", "i32", "i32", "i32"] as const;

/** The parameters of the kernels in churn.cu. */
export const SIGNATURES = {
  set_plan: ["buffer", "u32", "i32"],
  initialize: ["buffer", "i32", "u32"],
  sample: ["buffer", "buffer", "u32", ...SLICE],
  affine: ["buffer", "buffer", "buffer", ...SLICE],
  activate: ["buffer", "buffer", ...SLICE],
  add_scaled: ["buffer", "buffer", "buffer", "f32", ...SLICE],
  activate_backward: ["buffer", "buffer", "buffer", "f32", ...SLICE],
  affine_backward: ["buffer", "buffer", "buffer", "buffer", ...SLICE],
  sum_squares: ["buffer", "buffer", ...SLICE],
  accumulate: ["buffer", "buffer", "buffer", ...SLICE],
  update: ["buffer", "buffer", "i32", "f32", "buffer"],
} as const;

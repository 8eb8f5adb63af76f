/** The element types of activations, in the order of `Dtype` in churn.cu. */
export const DTYPES = ["f32", "f16", "bf16"] as const;

export type Dtype = typeof DTYPES[number];

/** plan, first row, row capacity, width, dtype */
const SLICE = ["const buffer", "i32", "i32", "i32", "i32"] as const;

/** The parameters of the kernels in churn.cu. */
export const SIGNATURES = {
  set_plan: ["buffer", "u32", "i32"],
  initialize: ["buffer", "i32", "u32"],
  sample: ["buffer", "buffer", "u32", ...SLICE],
  affine: ["buffer", "const buffer", "const buffer", ...SLICE],
  activate: ["buffer", "const buffer", ...SLICE],
  add_scaled: ["buffer", "const buffer", "const buffer", "f32", ...SLICE],
  activate_backward: ["buffer", "const buffer", "const buffer", "f32", ...SLICE],
  affine_backward: ["buffer", "const buffer", "const buffer", "const buffer", ...SLICE],
  sum_squares: ["buffer", "const buffer", ...SLICE],
  accumulate: ["buffer", "const buffer", "const buffer", ...SLICE],
  update: ["buffer", "const buffer", "i32", "f32", "const buffer"],
} as const;

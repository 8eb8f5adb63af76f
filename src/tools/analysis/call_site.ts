// Picks the one frame of a stack that a person would call the place where memory was allocated.
import type { Frame } from "./recording.ts";

const LIBRARY = /site-packages|dist-packages|node_modules|(^|\/)torch\/|\/lib\/python\d|^<frozen |^node:|\/jsr\.io\//;
/** Python's nameless functions are one expression each, so the line that calls one says more. */
const EXPRESSION = /^<(lambda|listcomp|setcomp|dictcomp|genexpr)>$/;
/** PyTorch's operators and autograd's nodes, as C++ stacks and as the profiler name them. */
const OPERATOR = /^torch::autograd::[\w:]+::apply$|^at::_ops::\w+::call$|^aten::|^autograd::engine::evaluate_function/;
const AUTOGRAD = /^torch::autograd::(Engine::|[\w:]+::apply$)|^autograd::engine::evaluate_function/;

export function isNative(frame: Frame): boolean {
  return frame.file === "";
}

/** The program's own innermost frame. A backward pass has none, and goes by its outermost operator. */
export function callSite(frames: readonly Frame[]): Frame | undefined {
  const own = frames.filter((frame) => !isNative(frame) && !LIBRARY.test(frame.file));
  return own.find(({ name }) => !EXPRESSION.test(name)) ?? own[0] ??
    frames.findLast(({ name }) => OPERATOR.test(name)) ?? frames.find((frame) => !isNative(frame)) ?? frames[0];
}

/** Whether autograd's engine made a stack that has no line of the program's. */
export function isBackward(frames: readonly Frame[]): boolean {
  const site = callSite(frames);
  return site !== undefined && isNative(site) && frames.some(({ name }) => AUTOGRAD.test(name));
}

export function formatFrame(frame: Frame): string {
  return isNative(frame) ? frame.name : `${frame.name} (${frame.file}:${frame.line})`;
}

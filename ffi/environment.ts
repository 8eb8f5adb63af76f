import { cString } from "./c_string.ts";

export const LIBC: Partial<Record<typeof Deno.build.os, string>> = { linux: "libc.so.6", windows: "ucrtbase.dll" };

/** A variable's value, if it has one and reading it is allowed already. Never prompts. */
export function grantedVariable(variable: string): string | undefined {
  return access(variable) === "granted" ? Deno.env.get(variable) || undefined : undefined;
}

function access(variable: string): Deno.PermissionState {
  return Deno.permissions.querySync({ name: "env", variable }).state;
}

/**
 * Reads a variable that says where CUDA is, without a prompt. `--allow-ffi` has to be enough to find CUDA, so without
 * `--allow-env` the C library is asked, as the dynamic loader would. `--deny-env` is honoured.
 */
export function searchVariable(variable: string): string | undefined {
  const name = LIBC[Deno.build.os];
  if (access(variable) !== "prompt" || name === undefined) return grantedVariable(variable);
  try {
    const libc = Deno.dlopen(name, { getenv: { parameters: ["buffer"], result: "pointer" } });
    const value = libc.symbols.getenv(cString(variable));
    libc.close();
    return value === null ? undefined : Deno.UnsafePointerView.getCString(value) || undefined;
  } catch {
    // An unusual C library only narrows the search.
    return undefined;
  }
}

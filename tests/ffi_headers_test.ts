// Compiles the bindings' claims as C++ assertions against the real CUDA headers.
import assert from "node:assert/strict";
import { existsSync, realpathSync } from "node:fs";
import { C } from "../ffi/constants.ts";
import { LAYOUTS } from "../ffi/structs.ts";
import { DRIVER_SYMBOLS, RUNTIME_SYMBOLS } from "../ffi/symbols.ts";
import { testUnless } from "./support/contract.ts";
import { findProgram, TOOLKITS } from "./support/toolkits.ts";

const PRELUDE = `
#include <cstddef>
#include <string_view>
#include <type_traits>
#include <cuda.h>
#include <cuda_runtime_api.h>
using namespace std;
struct i32 { template <class T> static constexpr bool is = is_same_v<T, int> || (is_enum_v<T> && sizeof(T) == 4); };
struct u32 { template <class T> static constexpr bool is = is_same_v<T, unsigned>; };
struct u64 { template <class T> static constexpr bool is = sizeof(T) == 8 && (is_pointer_v<T> || is_unsigned_v<T>); };
struct buffer { template <class T> static constexpr bool is = is_pointer_v<T>; };
using pointer = buffer;
template <class... Claimed, class Result, class... Parameters> constexpr bool matches(Result (*)(Parameters...)) {
  return []<class... Real>(Real*...) { return (Claimed::template is<Real> && ...); }((Result*)0, (Parameters*)0 ...);
}
#define TEXT(x) #x
#define EXPANDED(x) TEXT(x)
`;

function claims(symbols = { ...RUNTIME_SYMBOLS, ...DRIVER_SYMBOLS }) {
  const since = { cuStreamGetId: 12000, cuFuncGetParamInfo: 12040, cuCtxRecordEvent: 12050 };
  const signatures = Object.entries(symbols).map(([key, { name = key, parameters, result }]) =>
    `#if CUDA_VERSION >= ${since[name] ?? 0}
    static_assert(matches<${[result, ...parameters]}>(${name}), "${name}");
    static_assert(string_view(EXPANDED(${name})) == "${name}", "the header renames ${name}");
    #endif`
  );
  const constants = Object.entries(C).map(([name, value]) => `static_assert(${name} == ${value});`);
  const layouts = Object.entries(LAYOUTS).flatMap(([type, { size, fields }]) => [
    `static_assert(sizeof(${type}) == ${size});`,
    ...Object.entries(fields).map(([field, offset]) =>
      `static_assert(offsetof(${type}, ${field}) == ${offset} && sizeof(${type}{}.${field}) == 4);`
    ),
  ]);
  return [PRELUDE, ...signatures, ...constants, ...layouts].join("\n");
}

async function compile(include, source) {
  const args = ["-std=c++20", "-fsyntax-only", "-I", include, "-x", "c++", "-"];
  const child = new Deno.Command("g++", { args, stdin: "piped", stderr: "piped" }).spawn();
  await new Blob([source]).stream().pipeTo(child.stdin);
  const { success, stderr } = await child.output();
  return success ? "" : new TextDecoder().decode(stderr);
}

const includes = TOOLKITS.flatMap((root) => [`${root}/include`, `${root}/targets/x86_64-linux/include`])
  .filter((dir) => existsSync(`${dir}/cuda.h`)).map((dir) => realpathSync(dir));
const missing = includes.length === 0 ? "no CUDA headers" : !findProgram("g++") && "no g++";

testUnless(missing, "Every signature, constant and struct layout matches the CUDA headers", async () => {
  for (const include of new Set(includes)) assert.equal(await compile(include, claims()), "", include);
});

testUnless(missing, "The header check catches a wrong width, a wrong count and a renamed symbol", async () => {
  const wrong = [
    { cudaMalloc: { parameters: ["buffer", "u32"], result: "i32" } },
    { cudaMalloc: { parameters: ["buffer"], result: "i32" } },
    { cuMemGetInfo: { parameters: ["buffer", "buffer"], result: "i32" } },
  ];
  for (const symbols of wrong) assert.match(await compile(includes[0], claims(symbols)), /error/);
});

// Compiles the bindings' claims as C++ assertions against the real CUDA headers.
import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { NCCL, NCCL_SYMBOLS } from "../../examples/data_parallel/nccl.ts";
import { C } from "../../ffi/constants.ts";
import { DL, DL_LAYOUT } from "../../ffi/dlpack.ts";
import { LIBC_SYMBOLS, LINUX, LINUX_LAYOUTS } from "../../ffi/libc.ts";
import { ELF, ELF_LAYOUTS } from "../../ffi/elf.ts";
import { CONTEXT_BYTES, CONTEXT_FIELDS } from "../../ffi/long_call.ts";
import { NVRTC_SYMBOLS } from "../../ffi/nvrtc.ts";
import { LAYOUTS } from "../../ffi/structs.ts";
import { DRIVER_SYMBOLS, RUNTIME_SYMBOLS } from "../../ffi/symbols.ts";
import { DTYPES } from "../../src/interop/tensor.ts";
import { testUnless } from "../support/contract.ts";
import { findProgram, headerFolders, TOOLKITS } from "../support/toolkits.ts";

const PRELUDE = `
#include <cstddef>
#include <string_view>
#include <type_traits>
using namespace std;
struct i32 { template <class T> static constexpr bool is = is_same_v<T, int> || (is_enum_v<T> && sizeof(T) == 4); };
struct u32 { template <class T> static constexpr bool is = is_same_v<T, unsigned>; };
struct u64 { template <class T> static constexpr bool is = sizeof(T) == 8 && (is_pointer_v<T> || is_unsigned_v<T>); };
struct i64 { template <class T> static constexpr bool is = is_same_v<T, long>; };
template <int bytes> struct by_value { template <class T> static constexpr bool is = is_class_v<T> && sizeof(T) == bytes; };
struct buffer { template <class T> static constexpr bool is = is_pointer_v<T>; };
using pointer = buffer;
template <class... Claimed, class Result, class... Parameters> constexpr bool matches(Result (*)(Parameters...)) {
  return []<class... Real>(Real*...) { return (Claimed::template is<Real> && ...); }((Result*)0, (Parameters*)0 ...);
}
template <class... Claimed, class Result, class... Parameters> constexpr bool matches(Result (*)(Parameters..., ...)) {
  return is_same_v<Result, int>;
}
#define TEXT(x) #x
#define EXPANDED(x) TEXT(x)
`;

const CUDA = {
  headers: ["cuda.h", "cuda_runtime_api.h"],
  symbols: { ...RUNTIME_SYMBOLS, ...DRIVER_SYMBOLS },
  constants: C,
  layouts: LAYOUTS,
  fieldBytes: 4,
};

function claims({ headers, symbols, constants = {}, layouts = {}, fieldBytes, more = "" }) {
  const since = { cuStreamGetId: 12000, cuFuncGetParamInfo: 12040, cuGraphGetEdges_v2: 12030 };
  // The driver still exports these, but later headers declare only their successors.
  const until = { cuStreamGetCaptureInfo_v2: 13000, cuGraphGetEdges: 13000, cuGraphAddDependencies: 13000 };
  const typeName = (type) => typeof type === "string" ? type : `by_value<${8 * type.struct.length}>`;
  const signatures = Object.entries(symbols).map(([key, { name = key, parameters, result }]) =>
    `#if CUDA_VERSION >= ${since[name] ?? 0} && CUDA_VERSION < ${until[name] ?? 99000}
    static_assert(matches<${[result, ...parameters].map(typeName)}>(${name}), "${name}");
    static_assert(string_view(EXPANDED(${name})) == "${name}", "the header renames ${name}");
    #endif`
  );
  const offsets = (type, fields = {}, bytes) =>
    Object.entries(fields).map(([field, offset]) =>
      `static_assert(offsetof(${type}, ${field}) == ${offset} ${
        bytes ? `&& sizeof(${type}{}.${field}) == ${bytes}` : ""
      });`
    );
  return [
    ...headers.map((header) => `#include <${header}>`),
    PRELUDE,
    ...signatures,
    ...Object.entries(constants).map(([name, value]) => `static_assert(${name} == ${value});`),
    ...Object.entries(layouts).flatMap(([type, { size, fields, bytes }]) => [
      `static_assert(sizeof(${type}) == ${size});`,
      ...offsets(type, fields, fieldBytes),
      ...offsets(type, bytes, 1),
    ]),
    more,
  ].join("\n");
}

async function compile(folders, source) {
  const args = ["-std=c++20", "-fsyntax-only", ...folders.map((folder) => `-I${folder}`), "-x", "c++", "-"];
  const child = new Deno.Command("g++", { args, stdin: "piped", stderr: "piped" }).spawn();
  await new Blob([source]).stream().pipeTo(child.stdin);
  const { success, stderr } = await child.output();
  return success ? "" : new TextDecoder().decode(stderr);
}

const includes = headerFolders("cuda.h");
const noCompiler = !findProgram("g++") && "no g++";
const missing = includes.length === 0 ? "no CUDA headers" : noCompiler;

testUnless(missing, "Every signature, constant and struct layout matches the CUDA headers", async () => {
  for (const include of includes) assert.equal(await compile([include], claims(CUDA)), "", include);
});

const stubs = TOOLKITS.flatMap((root) => [`${root}/lib64/stubs`, `${root}/targets/x86_64-linux/lib/stubs`])
  .map((folder) => `${folder}/libcuda.so`).filter((path) => existsSync(path));

testUnless(
  stubs.length === 0 && "no stub of libcuda",
  "Every driver symbol resolves in NVIDIA's stub of libcuda",
  () => {
    // In a process of its own, since the stub would answer for libcuda.so.1 from then on.
    const program = `Deno.dlopen(Deno.args[0], ${JSON.stringify(DRIVER_SYMBOLS)})`;
    for (const stub of stubs) {
      const { success, stderr } = new Deno.Command(Deno.execPath(), { args: ["eval", program, stub] }).outputSync();
      assert.ok(success, new TextDecoder().decode(stderr));
    }
  },
);

const DL_CODES = {
  BOOL: "Bool",
  U8: "UInt",
  I8: "Int",
  F32: "Float",
  BF16: "Bfloat",
  C64: "Complex",
  F8_E4M3: "Float8_e4m3fn",
  F8_E4M3FNUZ: "Float8_e4m3fnuz",
  F8_E5M2: "Float8_e5m2",
  F8_E5M2FNUZ: "Float8_e5m2fnuz",
  F8_E8M0: "Float8_e8m0fnu",
  F6_E2M3: "Float6_e2m3fn",
  F6_E3M2: "Float6_e3m2fn",
  F4: "Float4_e2m1fn",
};

const OTHERS = {
  DLPack: {
    headers: ["dlpack/dlpack.h"],
    symbols: {},
    constants: {
      ...DL,
      ...Object.fromEntries(Object.entries(DL_CODES).map(([dtype, name]) => [`kDL${name}`, DTYPES[dtype].code])),
    },
    layouts: { DLManagedTensorVersioned: DL_LAYOUT },
  },
  NVRTC: { headers: ["nvrtc.h"], symbols: NVRTC_SYMBOLS },
  NCCL: {
    headers: ["nccl.h"],
    symbols: NCCL_SYMBOLS,
    constants: NCCL,
    more: "static_assert(offsetof(ncclConfig_t, magic) == 8 && offsetof(ncclConfig_t, blocking) == 16);",
  },
};

for (const [name, library] of Object.entries(OTHERS)) {
  const folders = headerFolders(library.headers[0]);
  testUnless(
    missing || (folders.length === 0 && `no ${library.headers}`),
    `The bindings match ${name}'s header`,
    async () => {
      for (const folder of folders) assert.equal(await compile([folder, includes[0]], claims(library)), "", folder);
    },
  );
}

testUnless(
  Deno.build.os !== "linux" ? "needs Linux" : noCompiler,
  "The bindings match the C library's headers",
  async () => {
    const headers =
      "cerrno csignal cstring dirent.h dlfcn.h ucontext.h fcntl.h poll.h pthread.h sys/file.h sys/mman.h sys/socket.h sys/sysinfo.h unistd.h"
        .split(
          " ",
        );
    const offsets = Object.entries(CONTEXT_FIELDS).map(([field, at]) => `offsetof(ucontext_t, ${field}) == ${at}`);
    const more = `static_assert(sizeof(ucontext_t) <= ${CONTEXT_BYTES} && ${offsets.join(" && ")});`;
    assert.equal(
      await compile([], claims({ headers, symbols: LIBC_SYMBOLS, constants: LINUX, layouts: LINUX_LAYOUTS, more })),
      "",
    );
    assert.equal(
      await compile([], claims({ headers: ["link.h"], symbols: {}, constants: ELF, layouts: ELF_LAYOUTS })),
      "",
    );
  },
);

testUnless(missing, "The header check catches a wrong width, a wrong count and a renamed symbol", async () => {
  const wrong = [
    { cudaMalloc: { parameters: ["buffer", "u32"], result: "i32" } },
    { cudaMalloc: { parameters: ["buffer"], result: "i32" } },
    { cuMemGetInfo: { parameters: ["buffer", "buffer"], result: "i32" } },
  ];
  for (const symbols of wrong) assert.match(await compile([includes[0]], claims({ ...CUDA, symbols })), /error/);
});

import assert from "node:assert/strict";
import { runProgram, tempDir, testUnless } from "../support/contract.ts";
import { NOT_LINUX } from "../support/processes.ts";
import { findProgram } from "../support/toolkits.ts";

/** Like a compiler, it adds exit handlers as it goes, and cannot stand one that runs before it is done. */
const LIBRARY = `#include <atomic>
#include <cstdlib>
#include <unistd.h>
static std::atomic<int> running;
extern "C" bool is_running() { return running > 0; }
extern "C" void work() {
  running++;
  for (int i = 0; i < 3000; i++) {
    atexit([] { if (running) _exit(99); });
    usleep(20);
  }
  running--;
}`;

const cannot = NOT_LINUX || (!findProgram("g++") && "no g++");

function build(dir, binding) {
  const library = `${dir.path}/library.so`;
  Deno.writeTextFileSync(`${dir.path}/library.cpp`, LIBRARY);
  const args = ["-shared", "-fPIC", `-Wl,-z,relro,-z,${binding}`, `${dir.path}/library.cpp`, "-o", library];
  assert.ok(new Deno.Command("g++", { args }).outputSync().success);
  return library;
}

testUnless(cannot, "The main thread holds a library only for as long as a call runs", async () => {
  using dir = tempDir();
  const path = build(dir, "lazy");
  const program = `import { longCall } from "ROOT/ffi/long_call.ts";
    const isLoaded = () => Deno.readTextFileSync("/proc/self/maps").includes("${path}");
    const library = Deno.dlopen("${path}", { work: { type: "pointer" } });
    const call = longCall(library.symbols.work, () => [0n]);
    library.close();
    const during = isLoaded();
    await call;
    console.log(during, isLoaded());`;
  const { stdout, stderr } = await runProgram(program, ["-A"]);
  assert.equal(stdout, "true false\n", stderr);
});

for (const binding of ["lazy", "now"]) {
  testUnless(
    cannot,
    `An exit waits for a long call, on any thread, before its library's handlers [${binding}]`,
    async () => {
      using dir = tempDir();
      const library = build(dir, binding);
      for (const inWorker of [false, true]) {
        const program = `import { longCall } from "ROOT/ffi/long_call.ts";
        const { work, is_running } = Deno.dlopen("${library}", {
          work: { type: "pointer" },
          is_running: { parameters: [], result: "bool" },
        }).symbols;
        let seen = 0;
        const isMain = !("postMessage" in self);
        if (isMain && ${inWorker}) new Worker(import.meta.url, { type: "module" });
        else for (const delay of isMain ? [0] : [0, 70, 140]) setTimeout(async () => {
          for (;;) await longCall(work, () => [0n]);
        }, delay);
        if (isMain) setInterval(() => is_running() && ++seen > 100 && Deno.exit(7), 2);
        if (isMain) setTimeout(() => Deno.exit(8), 20_000);`;
        const { code, stderr } = await runProgram(program, ["--allow-ffi", "--allow-read"], {
          // An exit that hangs is a failure too.
          signal: AbortSignal.timeout(30_000),
        });
        assert.equal(code, 7, stderr);
      }
    },
  );
}

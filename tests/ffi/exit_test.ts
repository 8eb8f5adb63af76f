// An exit while another thread is in a library that, like a compiler, cannot stand being torn down.
import assert from "node:assert/strict";
import { runProgram, tempDir, testUnless } from "../support/contract.ts";
import { NOT_LINUX } from "../support/processes.ts";
import { findProgram } from "../support/toolkits.ts";

/** It adds exit handlers as it works, which its constructor does too. It says on a pipe when it is at work. */
const LIBRARY = `#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <unistd.h>
static std::atomic<int> running;
extern "C" void work() {
  running++;
  for (int i = 0; i < 3000; i++) {
    atexit([] { if (running) _exit(99); });
    if (i == 1500) write(atoi(getenv("PIPE")), "w", 1);
    usleep(20);
  }
  running--;
}
extern "C" void say_goodbye() { atexit([] { puts("goodbye"); }); }
static int constructed = (getenv("SLOW_START") && (work(), 0));`;

const PRELUDE = `import { longCall } from "ROOT/ffi/long_call.ts";
  import { loadResident } from "ROOT/ffi/resident.ts";
  const isMain = !("postMessage" in self);
  const [path] = Deno.args;
  const open = () => Deno.dlopen(path, { work: { type: "pointer" }, say_goodbye: { parameters: [], result: "void" } });
  const startWorker = () => new Worker(import.meta.url, { type: "module" });

  const { pipe, read } = Deno.dlopen("libc.so.6", {
    pipe: { parameters: ["buffer"], result: "i32" },
    read: { parameters: ["i32", "buffer", "u64"], result: "i64", nonblocking: true },
  }).symbols;
  function exitOnceWorking() {
    const ends = new Int32Array(2);
    pipe(ends);
    Deno.env.set("PIPE", String(ends[1]));
    read(ends[0], new Uint8Array(1), 1n).then(() => Deno.exit(7));
  }`;

const cannot = NOT_LINUX || (!findProgram("g++") && "no g++");

async function run(program, { binding = "lazy", env = {} } = {}) {
  using dir = tempDir();
  const library = `${dir.path}/library.so`;
  Deno.writeTextFileSync(`${dir.path}/library.cpp`, LIBRARY);
  const args = ["-shared", "-fPIC", `-Wl,-z,relro,-z,${binding}`, `${dir.path}/library.cpp`, "-o", library];
  assert.ok(new Deno.Command("g++", { args }).outputSync().success);
  // An exit that hangs is a failure too.
  const signal = AbortSignal.timeout(30_000);
  return await runProgram(PRELUDE.replace("Deno.args", JSON.stringify([library])) + program, ["-A"], { env, signal });
}

for (const binding of ["lazy", "now"]) {
  testUnless(cannot, `An exit while a Worker loads a library runs none of its handlers [${binding}]`, async () => {
    const program = `if (isMain) exitOnceWorking(), startWorker(); else loadResident(path, "work");`;
    const { code, stderr } = await run(program, { binding, env: { SLOW_START: "1" } });
    assert.equal(code, 7, stderr);
  });
}

for (const inWorker of [false, true]) {
  const where = inWorker ? "a Worker" : "the main thread";
  testUnless(cannot, `An exit during overlapping long calls on ${where} keeps its code`, async () => {
    const program = `if (isMain) exitOnceWorking();
      if (isMain && ${inWorker}) startWorker();
      else {
        loadResident(path, "work");
        for (const delay of [0, 30, 60]) setTimeout(async () => {
          for (;;) await longCall(open().symbols.work, () => [0n]);
        }, delay);
      }`;
    const { code, stderr } = await run(program);
    assert.equal(code, 7, stderr);
  });
}

testUnless(cannot, "An exit waits for a long call if other code loaded the library first", async () => {
  const program = `Deno.env.set("PIPE", "-1");
    const { work } = open().symbols;
    exitOnceWorking();
    loadResident(path, "work");
    longCall(work, () => [0n]);`;
  const { code, stderr } = await run(program, { env: { SLOW_START: "1" } });
  assert.equal(code, 7, stderr);
});

testUnless(cannot, "A resident library stays loaded, and its stub leaves nothing behind", async () => {
  const program = `import { descriptors, readLink } from "ROOT/ffi/proc.ts";
    loadResident(path + ".missing", "work");
    loadResident(path, "work");
    open().close();
    const held = Deno.readTextFileSync("/proc/self/maps") + descriptors().map((n) => readLink("/proc/self/fd/" + n));
    console.log(held.includes(path), held.includes("gpupool-stub"), /rwxp .*\\[stack]/.test(held));`;
  const { stdout, stderr } = await run(program);
  assert.equal(stdout, "true false false\n", stderr);
});

testUnless(cannot, "Only the library that has the symbol loses its exit handlers", async () => {
  const outputs = ["work", "nvrtcVersion"].map(async (symbol) =>
    (await run(`loadResident(path, "${symbol}"); open().symbols.say_goodbye();`)).stdout
  );
  assert.deepEqual(await Promise.all(outputs), ["", "goodbye\n"]);
});

// Sharing between real processes, each with --allow-ffi alone.
import assert from "node:assert/strict";
import { fileURLToPath } from "node:url";
import { MemoryPool, openDevice } from "../../mod.ts";
import { assertFilled, destroyedEvents, MiB, NO_GPU, NO_REAL_GPU, ROOT, testUnless } from "../support/contract.ts";
import { loadProbes } from "../support/probes.ts";
import { ENDINGS, eventually, NOT_LINUX, openSockets, startProcess } from "../support/processes.ts";
import { findProgram, hasTorch } from "../support/toolkits.ts";

/** On a real GPU, several times what a process's CUDA context takes. */
const SIZE = NO_REAL_GPU ? 512 * MiB : 4096 * MiB;
const HEAD = { byteLength: 256 };
const cannot = NO_GPU || NOT_LINUX;
const OPEN = "globalThis.device = openDevice();";
const OWN = `${OPEN} globalThis.x = new MemoryPool(device).allocateShared(${SIZE}); x.fill(1, { byteLength: 256 });`;

for (const first of ["owner", "opener"]) {
  for (const [i, how] of ENDINGS.entries()) {
    const thenHow = ENDINGS[(i + 1) % ENDINGS.length];
    testUnless(
      cannot,
      `The ${first} ${how}, the other keeps the memory, and it returns when that ${thenHow} [cuda]`,
      async () => {
        using device = openDevice();
        const before = device.memoryInfo().free;
        const taken = () => before - device.memoryInfo().free;
        await using owner = startProcess();
        await using opener = startProcess();
        const [token] = await Promise.all([owner.run(`${OWN} return await x.share()`), opener.run(OPEN)]);
        await opener.run(
          `globalThis.x = await device.openShared("${token}"); x.fill(2, { byteLength: 1 }); device.synchronize()`,
        );
        const [gone, left] = first === "owner" ? [owner, opener] : [opener, owner];
        await gone.end(how);
        const use = "x.fill(3, { offset: 1, byteLength: 1 }); return [...x.read(new Uint8Array(3))]";
        assert.deepEqual([await left.run(use), taken() >= SIZE], [[2, 3, 1], true]);
        if (first === "owner") {
          await assert.rejects(device.openShared(token), {
            name: "NotFound",
            message: RegExp(`process ${owner.pid}, has exited`),
          });
        }
        await left.end(thenHow);
        await eventually(() => taken() < SIZE / 8);
      },
    );
  }
}

testUnless(cannot, "The memory returns when the last holder frees it, and no socket is left [cuda]", async () => {
  using device = openDevice();
  await using owner = startProcess();
  const token = await owner.run(`${OWN} return await x.share()`);
  const sockets = openSockets();
  const x = await device.openShared(token);
  const held = device.memoryInfo().free;
  await owner.run("device.synchronize(); x.free()");
  await assert.rejects(device.openShared(token), /withdrawn/);
  assertFilled(x, 1, HEAD);
  x.free();
  await eventually(() => device.memoryInfo().free > held + 0.9 * SIZE);
  assert.deepEqual(openSockets(), sockets);
});

testUnless(cannot, "An owner that dies in the middle of the handshake gives an error, not a wait [cuda]", async () => {
  using device = openDevice();
  await using owner = startProcess();
  const token = await owner.run(`${OWN} return await x.share()`);
  Deno.kill(owner.pid, "SIGSTOP");
  const refused = assert.rejects(device.openShared(token), { name: "NotFound" });
  await owner.end("is killed");
  await refused;
});

testUnless(cannot, "An event opens while its owner is busy, but not once that has gone [cuda]", async () => {
  using device = openDevice();
  await using owner = startProcess();
  const token = await owner.run(
    `${OPEN} globalThis.event = device.createSharedEvent(); event.record(); return event.token`,
  );
  await owner.tell("Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0)");
  using event = device.openSharedEvent(token);
  await event.done();
  assert.throws(() => device.openSharedEvent(`${token}0`), /malformed/);
  await owner.end("is killed");
  assert.throws(() => device.openSharedEvent(token), /has exited/);
  device.defaultStream.wait(event);
  await eventually(() => device.defaultStream.timeline.idle());
});

for (const how of ["closes it", ...ENDINGS]) {
  testUnless(cannot, `A closed event is destroyed once the process that opened it ${how} [cuda]`, async () => {
    using device = openDevice();
    await using opener = startProcess();
    const sockets = openSockets();
    const event = device.createSharedEvent();
    await opener.run(`${OPEN} globalThis.event = device.openSharedEvent("${event.token}")`);
    using destroyed = destroyedEvents(device);
    event.close();
    await opener.run("event.record(); event.synchronize()");
    assert.deepEqual(destroyed.handles, []);
    await (how === "closes it" ? opener.run("device.close()") : opener.end(how));
    await eventually(() => destroyed.handles.length === 1);
    assert.deepEqual(openSockets(), sockets);
  });
}

testUnless(NO_REAL_GPU || NOT_LINUX, "A stream in another process waits for a shared event [cuda]", async () => {
  using device = openDevice();
  await using reader = startProcess();
  const stream = device.createStream();
  const x = new MemoryPool(device).allocateShared(256, stream);
  const { busy } = loadProbes(device);
  const event = device.createSharedEvent();
  await reader.run(
    `${OPEN} globalThis.x = await device.openShared("${await x.share()}", { stream: device.createStream() });
    globalThis.event = device.openSharedEvent("${event.token}")`,
  );
  for (let round = 1; round <= 3; round++) {
    busy(stream, 500);
    x.fill(round);
    event.record(stream);
    assert.deepEqual(await reader.run("x.stream.wait(event); return [event.query(), x.read()[0]]"), [false, round]);
  }
});

async function python(input, ...args) {
  const cwd = fileURLToPath(new URL("examples", ROOT));
  const piped = { stdin: "piped", stdout: "piped", stderr: "piped" };
  const child = new Deno.Command("python3", { args: ["-B", ...args], cwd, ...piped }).spawn();
  await new Blob([input]).stream().pipeTo(child.stdin);
  const { stdout, stderr } = await child.output();
  return new TextDecoder().decode(Uint8Array.of(...stdout, ...stderr));
}

const noPython = !findProgram("python3") && "no Python";

testUnless(cannot || noPython, "Python opens a token with its standard library alone [cuda]", async () => {
  using device = openDevice();
  const x = new MemoryPool(device, { debug: { onReport() {} } }).allocateShared(24);
  const token = await x.share();
  const program = `import ctypes, shared_tensor
memory = shared_tensor.SharedMemory(input())
interface = memory.array("<f4", (2, 3)).__cuda_array_interface__
memory._in_context(memory._cuda.cuMemsetD8_v2, ctypes.c_uint64(interface["data"][0]), 7, ctypes.c_size_t(24))
print(interface["shape"])
del memory`;
  assert.equal(await python(token, "-c", program), "(2, 3)\n");
  assertFilled(x, 7);
  x.free();
  assert.match(await python(token, "-c", program), /LookupError: The token was withdrawn/);
});

testUnless(
  NO_REAL_GPU || (!hasTorch() && "no PyTorch"),
  "PyTorch changes what Deno wrote, and Deno reads it [cuda]",
  async () => {
    using device = openDevice();
    const x = new MemoryPool(device).allocateShared(12);
    x.write(Float32Array.of(1, 2, 3));
    assert.match(await python(await x.share(), "shared_tensor.py"), /3 floats that add up to 6.0/);
    assert.deepEqual([...x.read(new Float32Array(3))], [2, 4, 6]);
  },
);

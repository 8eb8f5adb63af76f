// Runs one test body on the simulated driver, and again on CUDA when a GPU is there.
import assert from "node:assert/strict";
import { TWINS } from "../../kernels/twins.ts";
import { CudaError, MemoryPool, openDevice, OutOfMemoryError, PinnedPool } from "../../mod.ts";
import { DEVICE_BACKENDS } from "../../src/resources/backends.ts";
import { firstOther } from "../../src/util/bytes.ts";
import { plugIn } from "../../src/entry/simulated_device.ts";
import { SimulatedDriver } from "../../src/simulated/driver.ts";
import { checkPools } from "./invariants.ts";
import { loadProbes, PROBE_TWINS } from "./probes.ts";

export { GiB, KiB, MiB } from "../../src/util/size.ts";
export { DEVICE_BACKENDS };
export const ALL_BACKENDS = [...DEVICE_BACKENDS, "pinned"];

function whyNoGpu() {
  try {
    openDevice().close();
  } catch (error) {
    return error.message.split("\n")[0];
  }
}

export const NO_GPU = whyNoGpu();

/** For what the stand-in libraries cannot show, since they run all work at once. */
export const NO_REAL_GPU = NO_GPU ?? (Deno.env.has("STAND_IN_MEMORY") && "the GPU is a stand-in");

/** A test that is reported as skipped, with the reason, if there is one. */
export function testUnless(reason, name, fn) {
  Deno.test({ name: reason ? `${name} (skipped: ${reason})` : name, ignore: Boolean(reason), fn });
}

/** A simulated GPU on a driver of its own, or on the one given. */
export function simulated(options = {}, driver = new SimulatedDriver()) {
  return plugIn(driver, { memory: "80GiB", kernels: { ...TWINS, ...PROBE_TWINS }, ...options });
}

export function assertNoLeaks(driver) {
  assert.deepEqual(Object.entries(driver.census()).filter(([, count]) => count > 0), []);
  for (const gpu of driver.machine.gpus) assert.equal(gpu.used, 0);
}

async function run(device, backend, body) {
  let probes;
  try {
    await body({
      device,
      backend,
      newPool: (options) =>
        backend === "pinned" ? new PinnedPool(device, options) : new MemoryPool(device, { backend, ...options }),
      newPinnedPool: (options) => new PinnedPool(device, options),
      /** Calls the driver as another library would. */
      raw: (action) => device.context.call(action),
      /** Fills the GPU, as another library would, until the result is disposed. About `bytes` stay free. */
      leaveFree(bytes) {
        const ballast = device.context.call((driver) => driver.malloc(device.memoryInfo().free - bytes));
        return { [Symbol.dispose]: () => device.context.call((driver) => driver.free(ballast)) };
      },
      get probes() {
        return probes ??= loadProbes(device);
      },
    });
    checkPools(device);
  } finally {
    device.close();
  }
  if (device.simulated) assertNoLeaks(device.context.driver);
}

/** Afterwards the pools' invariants are checked, and on the simulated driver that closing leaked nothing. */
export function contract(name, body, backends = DEVICE_BACKENDS) {
  for (const backend of backends) {
    const suffix = backends.length > 1 ? `, ${backend}` : "";
    Deno.test(`${name} [simulated${suffix}]`, () => run(simulated(), backend, body));
    testUnless(NO_GPU, `${name} [cuda${suffix}]`, () => run(openDevice(), backend, body));
  }
}

/** For behaviour that no backend changes. */
export function contractOnce(name, body) {
  contract(name, body, ["mempool"]);
}

/** Records the names of the driver calls that `action` makes, leaving out the context checks. */
export function driverCalls(device, action) {
  const { driver } = device.context;
  const calls = [];
  const names = driverMethods(driver);
  for (const name of names) {
    driver[name] = function (...args) {
      calls.push(name);
      return Object.getPrototypeOf(driver)[name].apply(driver, args);
    };
  }
  try {
    action();
  } finally {
    for (const name of names) delete driver[name];
  }
  return calls;
}

export function driverMethods(driver) {
  return Object.getOwnPropertyNames(Object.getPrototypeOf(driver))
    .filter((name) =>
      !["constructor", "census", "currentContext", "isCurrent", "setContext", "openContext", "sharedHostBytes"]
        .includes(name)
    );
}

/** Makes a driver method fail from its `nth` call on, until the result is disposed. */
export function failing(device, method, { nth = 1, code = 999 } = {}) {
  const { driver } = device.context;
  driver[method] = (...args) => {
    if (--nth <= 0) throw new CudaError(code, `${method} was made to fail`);
    return Object.getPrototypeOf(driver)[method].apply(driver, args);
  };
  return { [Symbol.dispose]: () => delete driver[method] };
}

/** The `OutOfMemoryError` that an action throws. */
export function failure(action) {
  try {
    action();
  } catch (error) {
    assert.ok(error instanceof OutOfMemoryError, error);
    return error;
  }
  assert.fail("There was room");
}

export function assertFilled(buffer, byte, options) {
  const bytes = buffer.read(undefined, options);
  assert.ok(bytes.length > 0);
  const wrong = firstOther(bytes, byte);
  assert.equal(wrong, -1, `byte ${wrong} is ${bytes[wrong]}, not ${byte}`);
}

export function overlaps(a, b) {
  return a.address < b.address + b.byteLength && b.address < a.address + a.byteLength;
}

/** Where a buffer is, for comparing after it is freed. */
export function extent({ address, byteLength }) {
  return { address, byteLength };
}

export const ROOT = new URL("../../", import.meta.url);

/** Runs Deno in the project's root. */
export async function deno(args, options = {}) {
  const { code, stdout, stderr } = await new Deno.Command(Deno.execPath(), {
    args,
    cwd: ROOT,
    stdin: "null",
    ...options,
    env: { NO_COLOR: "1", ...options.env },
  }).output();
  // Deno's own notices depend on what its cache holds.
  const said = new TextDecoder().decode(stderr).replace(/^Download http.*\n/gm, "");
  return { code, stdout: new TextDecoder().decode(stdout), stderr: said };
}

/** Runs a program, in which ROOT/ stands for the project's root. */
export async function runProgram(source, flags = ["--allow-ffi"], options = {}) {
  using dir = tempDir();
  const file = `${dir.path}/program.ts`;
  Deno.writeTextFileSync(file, source.replaceAll("ROOT/", ROOT.href));
  return await deno(["run", ...flags, file], options);
}

/** Why Deno cannot fetch what it has not cached, if its output says so. */
export function offlineBy(stderr) {
  return /error sending request/.test(stderr) && "npm cannot be reached";
}

export function tempDir() {
  const path = Deno.makeTempDirSync();
  return { path, [Symbol.dispose]: () => Deno.removeSync(path, { recursive: true }) };
}

/** The handles of the events that a device's driver destroys from here on. */
export function destroyedEvents({ context: { driver } }) {
  const handles = [];
  driver.destroyEvent = (handle) => {
    Object.getPrototypeOf(driver).destroyEvent.call(driver, handle);
    handles.push(handle);
  };
  return { handles, [Symbol.dispose]: () => delete driver.destroyEvent };
}

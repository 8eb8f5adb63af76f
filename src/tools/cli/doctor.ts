import { CudaUnavailableError } from "../../../ffi/errors.ts";
import { type Cuda, formatVersion, loadCuda } from "../../../ffi/load.ts";
import { loadNvrtc } from "../../../ffi/nvrtc.ts";
import { DEVICE_BACKENDS } from "../../resources/backends.ts";
import type { Device } from "../../pool/api.ts";
import { openDevice } from "../../entry/open.ts";
import { confFromEnvironment } from "../../pool/conf.ts";
import { MemoryPool } from "../../pool/pool.ts";
import { formatSize } from "../../util/size.ts";
import { type Command, Flags } from "./flags.ts";
import { linesOf, print } from "./output.ts";
import { VERSION } from "./version.ts";

const HELP = `Usage: doctor

Prints the CUDA libraries found, their versions, each GPU and the backends that work on it; or what is missing and how
to get it. Exits with 1 if no GPU can be used.`;

const CONF_HINT = " (a program needs --allow-env=GPUPOOL_CONF to read it)";

/** Runs a check that says what it found, and prints that or the error. Returns whether it passed. */
function check(name: string, probe: () => string): boolean {
  try {
    print(linesOf(`${name}: ${probe()}`));
    return true;
  } catch (error) {
    const missing = error instanceof CudaUnavailableError ? `no ${error.missing}.\n` : "";
    print(linesOf(`${name}: ${missing}${(error as Error).message}`));
    return false;
  }
}

function tryBackend(device: Device, backend: typeof DEVICE_BACKENDS[number]): string {
  using pool = new MemoryPool(device, { backend, limit: Infinity, initialSize: 0 });
  using buffer = pool.allocate(1);
  buffer.fill(42);
  if (buffer.read()[0] !== 42) throw new Error("a byte that was written did not come back");
  return "works";
}

function checkGpu(ordinal: number): boolean {
  let device: Device | undefined;
  check(`GPU ${ordinal}`, () => {
    const { free, total } = (device = openDevice(ordinal)).memoryInfo();
    return `${device.name}, ${formatSize(free)} free of ${formatSize(total)}`;
  });
  using opened = device;
  return opened !== undefined &&
    DEVICE_BACKENDS.filter((name) => check(`  ${name}`, () => tryBackend(opened, name))).length > 0;
}

function run(args: string[]): void {
  new Flags(args, {});
  print([`gpupool ${VERSION}, Deno ${Deno.version.deno} on ${Deno.build.target}`]);
  check("GPUPOOL_CONF", () => Deno.inspect(confFromEnvironment()).replace("{}", "none in force") + CONF_HINT);
  let cuda: Cuda | undefined;
  check("CUDA", () => {
    const { driverPath, driverVersion, runtimePath, runtimeVersion } = cuda = loadCuda();
    return `found\n  driver: ${driverPath}, for CUDA up to ${formatVersion(driverVersion)}\n` +
      `  runtime: ${runtimePath}, CUDA ${formatVersion(runtimeVersion)}`;
  });
  check("NVRTC, which only device.compile() needs", () => {
    const { path, version } = loadNvrtc(cuda);
    return `${path}, CUDA ${formatVersion(version)}`;
  });
  if (Array.from({ length: cuda?.deviceCount ?? 0 }, (_, ordinal) => checkGpu(ordinal)).includes(true)) return;
  print(["", "No GPU can be used. The simulated device, churn, replay and report work without one."]);
  Deno.exitCode = 1;
}

export const doctor: Command = { summary: "say what CUDA was found, or what is missing", help: HELP, run };

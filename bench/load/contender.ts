// Moves one file's bytes in one way, as the first work of a new process, and prints the figures as JSON.
import { MemoryPool, openDevice, PinnedPool } from "../../mod.ts";
import { loadSafetensors } from "../../src/entry/safetensors.ts";
import { GiB, MiB } from "../../src/util/size.ts";
import { timeWithStall } from "../stall.ts";

export interface Figures {
  readonly ms: number;
  readonly stallMs?: number;
  readonly hostBytes?: number;
}

const [way, path] = Deno.args;
const { size } = Deno.statSync(path);

async function timed(action: () => unknown): Promise<Figures> {
  const { rss } = Deno.memoryUsage();
  const { milliseconds, stall } = await timeWithStall(action);
  return { ms: milliseconds, stallMs: stall, hostBytes: Deno.memoryUsage().rss - rss };
}

async function load(): Promise<Figures> {
  const device = openDevice();
  const spillable = way === "spillable";
  const pool = new MemoryPool(device, {
    backend: way === "expandable" ? way : undefined,
    limit: spillable ? Math.floor(size / 2) : undefined,
  });
  return await timed(() => loadSafetensors(pool, path, { spillable }));
}

/** One thread to a core, each into memory that is there already. */
async function read(): Promise<Figures> {
  const slots = Array.from({ length: navigator.hardwareConcurrency }, () => new Uint8Array(4 * MiB).fill(1));
  let next = 0;
  const { ms } = await timed(() =>
    Promise.all(slots.map(async (slot) => {
      using file = Deno.openSync(path);
      while (next < size) {
        file.seekSync(next, Deno.SeekMode.Start);
        next += slot.length;
        await file.read(slot);
      }
    }))
  );
  return { ms };
}

async function upload(): Promise<Figures> {
  const device = openDevice();
  const [onGpu, onHost] = [new MemoryPool(device), new PinnedPool(device)].map((pool) => pool.allocate(GiB / 4));
  const { ms } = await timed(() => {
    for (let done = 0; done < size; done += onHost.byteLength) {
      onGpu.copyFrom(onHost, { byteLength: Math.min(onHost.byteLength, size - done) });
    }
    device.synchronize();
  });
  return { ms };
}

console.log(JSON.stringify(await (way === "read" ? read : way === "upload" ? upload : load)()));
Deno.exit();

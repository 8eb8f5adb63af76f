// A seeded program of public calls, misuse included, that notes what came of each. It waits before it reads, so nothing
// that it notes depends on timing or on addresses.
import { MemoryPool, PinnedPool } from "../../mod.ts";
import { seededRandom } from "../../src/util/random.ts";
import { DEVICE_BACKENDS, KiB, MiB } from "./contract.ts";
import { loadProbes } from "./probes.ts";

const PER_THREAD_STREAM = Deno.UnsafePointer.create(2n);
/** Only this much of a buffer is ever written or read. */
const HEAD = 256;

export async function runRandomProgram(device, seed, steps) {
  const random = seededRandom(seed);
  const pick = (items) => items[random(items.length)];
  const pool = new MemoryPool(device, { backend: DEVICE_BACKENDS[seed % 3], limit: "1GiB" });
  const pinned = new PinnedPool(device);
  const { module, stamp } = loadProbes(device);
  const relay = module.kernel("relay", ["buffer", { bytes: 4 }, "u32"]);
  const streams = [
    device.defaultStream,
    device.createStream(),
    device.createStream(),
    device.wrapStream(PER_THREAD_STREAM),
  ];
  const memory = pool.graphMemory();
  const shared = device.createSharedEvent();
  const budget = pool.budget({ limit: "12MiB" });
  // Closed and freed things stay in these for a while, to be misused.
  const buffers = [pool.allocate(0)];
  const graphs = [];
  const events = [shared];
  const tokens = ["gpupool1"];
  const recent = (items) => pick(items.slice(-6));
  const size = () => pick([HEAD, 3 * KiB, MiB, 5 * MiB]);
  const head = () => ({ byteLength: HEAD, stream: pick(streams) });
  const keep = (buffer) => {
    buffers.push(buffer);
    buffer.fill(random(256), { byteLength: HEAD });
  };

  const work = {
    fill: () => recent(buffers).fill(random(256), head()),
    write: () => recent(buffers).write(new Uint8Array(HEAD).fill(random(256)), { stream: pick(streams) }),
    copy: () => recent(buffers).copyFrom(recent(buffers), head()),
    launch: () => {
      const target = recent(buffers);
      const block = pick([32, [2, 2, 64], [1, 1, 128], 1025]);
      stamp.launch(
        { grid: 1, block, stream: pick(streams) },
        target,
        Math.min(8, target.byteLength >> 2),
        random(99),
        0,
      );
    },
    sharedMemory: () => {
      const sharedMemory = pick([KiB, 40 * KiB, MiB]);
      const target = recent(buffers).subarray(0, 4);
      const words = pick([Uint32Array.of(256), Uint32Array.of(8), Uint16Array.of(8)]);
      relay.launch({ grid: 1, block: 1, sharedMemory, stream: pick(streams) }, target, words, random(99));
    },
    record: () => void events.push(pick(streams).record({ timing: random(2) === 0 })),
    recordShared: () => shared.record(pick(streams)),
    wait: () => pick(streams).wait(recent(events)),
    synchronize: () => pick([device, ...streams, recent(events)]).synchronize(),
  };

  function capture() {
    const stream = pick(streams);
    const [input, output] = [recent(buffers), recent(buffers)];
    const misuse = random(4) === 0;
    const body = () => {
      using temporary = pool.allocate(size(), stream);
      temporary.copyFrom(input, { byteLength: HEAD });
      output.copyFrom(temporary, { byteLength: HEAD, stream });
      if (misuse) pick([() => stream.synchronize(), () => shared.record(stream), () => pool.emptyCache()])();
    };
    graphs.push(stream.capture(body, { memory: pick([memory, undefined]) }));
  }

  const actions = {
    ...work,
    allocate: () => keep(pick([pool, pool, pinned]).allocate(size(), pick(streams))),
    allocateInBudget: () => keep(budget.allocate(size(), pick(streams))),
    allocateAsync: async () => keep(await pool.allocateAsync(size(), { stream: pick(streams) })),
    tryAllocate: () => pool.tryAllocate(pick([MiB, 2048 * MiB]))?.free() ?? pool.stats().failedAllocations,
    setLimit: () => pool.setLimit(pick([0, "768MiB", "1GiB"])),
    allocateTooMuch: () => pool.allocate(2048 * MiB),
    allocateResizable: () => keep(pool.allocateResizable(size(), { maxByteLength: 8 * MiB, stream: pick(streams) })),
    resize: () => recent(buffers).resize?.(pick([HEAD, 7 * MiB, 9 * MiB])),
    async share() {
      keep(pool.allocateShared(size(), pick(streams)));
      tokens.push(await buffers.at(-1).share());
    },
    open: async () => void buffers.push(await device.openShared(recent(tokens), { stream: pick(streams) })),
    async openReadOnly() {
      using owned = pool.allocateShared(HEAD);
      using opened = await device.openShared(await owned.share({ readOnly: true }));
      return random(2) === 0 ? opened.fill(1) : `${opened.read(new Uint8Array(4))}`;
    },
    openEvent: () => void events.push(device.openSharedEvent(pick([shared.token, recent(tokens)]))),
    async wrap() {
      using wrapper = device.wrapMemory(recent(buffers).address, HEAD);
      return `${await wrapper.readAsync(new Uint8Array(4))}`;
    },
    free: () => recent(buffers).free(),
    read: () => `${recent(buffers).read(new Uint8Array(8), { stream: pick(streams) })}`,
    readAsync: async () => `${await recent(buffers).readAsync(new Uint8Array(8))}`,
    capture,
    replay: () => recent(graphs)?.launch(pick(streams)),
    closeGraph: () => recent(graphs)?.close(),
    elapsed: () => typeof recent(events).elapsedSince(recent(events)),
    emptyCache: () => pool.emptyCache(),
    sleep: () => pool.sleep().then(() => pool.wake()),
  };

  // With this live, a limit of 0 is always refused.
  pool.allocate(HEAD);
  const notes = [];
  for (let step = 0; step < steps; step++) {
    const [name, action] = pick(Object.entries(actions));
    let outcome;
    try {
      outcome = await action();
    } catch (error) {
      outcome = `${error.name} ${error.code ?? ""}`.trim();
    }
    device.synchronize();
    notes.push(`${name}: ${outcome ?? "done"}`);
  }
  return notes;
}

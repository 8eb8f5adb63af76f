// A seeded program with no waits at all, beside a model that finishes each call before the next begins.
import { MemoryPool, OutOfMemoryError, PinnedPool } from "../../mod.ts";
import { PublicDevice } from "../../src/entry/device.ts";
import { seededRandom } from "../../src/util/random.ts";
import { DEVICE_BACKENDS, MiB } from "./contract.ts";
import { checkPools } from "./invariants.ts";
import { blendWords, loadProbes } from "./probes.ts";

const WORDS = 64;
const BYTES = 4 * WORDS;
/** Few, so that the calls meet. */
const MOST_BUFFERS = 7;
const MOST_GRAPHS = 3;

/** Returns a line for each read that differs from the model's. */
export async function runUnorderedProgram(device, seed, steps) {
  const random = seededRandom(seed);
  const pick = (items) => items[random(items.length)];
  const take = (items) => items.splice(random(items.length), 1)[0];
  const library = (action) => device.context.call(action);
  await using cleanUp = new AsyncDisposableStack();
  const foreignStream = library((driver) => driver.createStream());
  const foreignMemory = library((driver) => driver.malloc(BYTES));
  cleanUp.defer(() => library((driver) => [driver.destroyStream(foreignStream), driver.free(foreignMemory)]));
  const second = cleanUp.use(new PublicDevice(device.context.driver, device.ordinal));
  const wrapped = cleanUp.use(device.wrapStream(Deno.UnsafePointer.create(foreignStream)));
  const pool = cleanUp.use(new MemoryPool(device, { backend: DEVICE_BACKENDS[seed % 3] }));
  const pinned = cleanUp.use(new PinnedPool(device));
  // Room for three buffers, so a graph that uses more is refused.
  const tight = cleanUp.use(new MemoryPool(device, { backend: DEVICE_BACKENDS[seed % 3], limit: 6 * MiB }));
  const secondPool = new MemoryPool(second);
  const memory = pool.graphMemory();
  const { module, blend, busy, stampAt } = loadProbes(device);
  const own = [device.createStream(), device.createStream(), device.createStream()];
  const secondStreams = [second.defaultStream, second.createStream()];
  const foreignWords = new Uint32Array(WORDS);

  /** Each is a handle, its words in the model, and the handle whose free ends it. */
  let items = [];
  const graphs = [];
  const reads = [];
  const wrong = [];
  /** In a capture: its streams, and the model's steps, which run at each launch. */
  let capture;

  const onDevice = () => pick([device.defaultStream, wrapped, ...own]);
  const local = () => items.filter(({ buffer }) => buffer.stream.context === device.context);
  const usable = () => capture ? local() : items;
  const delay = () => random(4) * 50;
  const model = (step) => capture ? capture.steps.push(step) : step();

  /** Sometimes none, which leaves the choice to gpupool. */
  function streamFor(...buffers) {
    if (capture) return pick([undefined, ...capture.streams]);
    if (buffers[0].stream.context !== device.context) return pick(secondStreams);
    const same = buffers.every(({ stream }) => !stream.closed && stream.context === device.context);
    return same && random(3) === 0 ? undefined : onDevice();
  }

  /** Half the time all of it. */
  function partOf({ words }, count = random(2) ? words.length : 1 + random(words.length)) {
    const begin = random(words.length - count + 1);
    return { words: words.subarray(begin, begin + count), offset: 4 * begin, byteLength: 4 * count };
  }

  function pairOf(among) {
    const [target, source] = [pick(among), pick(among)];
    const most = Math.min(target.words.length, source.words.length);
    const count = random(2) ? most : 1 + random(most);
    const [to, from] = [partOf(target, count), partOf(source, count)];
    const apart = Math.abs(to.words.byteOffset - from.words.byteOffset) >= 4 * count;
    return to.words.buffer !== from.words.buffer || apart ? { target, source, to, from } : undefined;
  }

  function add(buffer, words, root) {
    const item = { buffer, words };
    item.root = root ?? item;
    items.push(item);
    return item;
  }

  function fill(item, { words, ...range } = partOf(item)) {
    const byte = random(256);
    item.buffer.fill(byte, { ...range, stream: streamFor(item.buffer) });
    model(() => words.fill(0x01010101 * byte));
  }

  function create(buffer, words = new Uint32Array(WORDS)) {
    const item = add(buffer, words);
    fill(item, partOf(item, WORDS));
    return item;
  }

  function free({ root }) {
    root.buffer.free();
    items = items.filter((item) => item.root !== root);
  }

  function check(step, found, expected) {
    if (found.some((word, i) => word !== expected[i])) wrong.push(`seed ${seed}, step ${step}: wrong bytes`);
  }

  /** The host fills and writes pinned memory itself, which a capture cannot record. */
  const fillable = () => pick(usable().filter(({ buffer }) => !capture || !buffer.onHost));

  const work = {
    fill(item = fillable()) {
      if (item) fill(item);
    },
    write(item = fillable()) {
      if (!item) return;
      const { words, offset } = partOf(item);
      const data = words.map(() => random(2 ** 30));
      item.buffer.write(data, { offset, stream: streamFor(item.buffer) });
      model(() => words.set(data));
    },
    copy({ target, source, to, from } = pairOf(usable()) ?? {}) {
      if (!target) return;
      const { offset, byteLength } = to;
      const stream = streamFor(
        ...target.buffer.onHost ? [source.buffer, target.buffer] : [target.buffer, source.buffer],
      );
      const range = { offset, sourceOffset: from.offset, byteLength };
      if (random(4) === 0) target.buffer.copyRanges(source.buffer, [range], { stream });
      else target.buffer.copyFrom(source.buffer, { ...range, stream });
      model(() => to.words.set(from.words));
    },
    launch({ target, source, to, from } = local().length > 0 && pairOf(local()) || {}) {
      if (!target) return;
      const cut = ({ buffer }, { offset, byteLength }) =>
        byteLength === buffer.byteLength ? buffer : buffer.subarray(offset, offset + byteLength);
      const stream = capture ? pick(capture.streams) : onDevice();
      blend.launch({ grid: 1, block: 32, stream }, cut(target, to), cut(source, from), to.words.length, delay());
      model(() => to.words.set(blendWords(to.words, from.words)));
    },
  };

  function captureBody(origin) {
    const temporaries = [];
    for (let n = 1 + random(6); n > 0 && local().length > 0; n--) {
      const side = pick(own);
      if (random(4) === 0 && !capture.streams.includes(side)) {
        side.wait(origin.record());
        capture.streams.push(side);
      }
      if (random(4) === 0) temporaries.push(create(pool.allocate(BYTES, pick([undefined, ...capture.streams]))));
      pick([work.fill, work.write, work.copy, work.copy, work.launch, work.launch])();
      if (temporaries.length > 0 && random(2) === 0) free(take(temporaries));
    }
    temporaries.forEach(free);
  }

  const allocations = [
    ...Array(4).fill(() => create(pool.allocate(BYTES, onDevice()))),
    ...Array(3).fill(() => create(pinned.allocate(BYTES, onDevice()))),
    ...Array(seed % 5 === 0 ? 40 : 2).fill(() => create(tight.allocateSpillable(BYTES, onDevice()))),
    () => {
      using sparse = pool.allocateSparse(8 * MiB, onDevice());
      sparse.commit(3 * MiB, 3 * MiB + BYTES);
      create(sparse.subarray(3 * MiB, 3 * MiB + BYTES).retain());
    },
    () => create(secondPool.allocate(BYTES, pick(secondStreams))),
    () => create(pool.allocateResizable(BYTES, { maxByteLength: MiB, stream: onDevice() })),
    () => create(device.wrapMemory(foreignMemory, BYTES, { stream: onDevice() }), foreignWords),
    async () => {
      const { buffer, words } = create(pool.allocateShared(BYTES, onDevice()));
      add(await pick([device, second]).openShared(await buffer.share()), words);
    },
  ];

  const reading = {
    read(step, item = pick(items)) {
      const { words, offset } = partOf(item);
      check(step, item.buffer.read(new Uint32Array(words.length), { offset, stream: streamFor(item.buffer) }), words);
    },
    readAsync(step, item = pick(items)) {
      const { words, offset } = partOf(item);
      const expected = words.slice();
      const read = item.buffer.readAsync(new Uint32Array(words.length), { offset, stream: streamFor(item.buffer) });
      reads.push(read.then((found) => check(step, found, expected), (error) => wrong.push(error.message)));
    },
    view(step, item = pick(items.filter(({ buffer }) => buffer.onHost))) {
      if (!item) return;
      const view = item.buffer.view(Uint32Array);
      check(step, view, item.words);
      item.words.set(view.fill(step));
    },
  };

  function launchGraph(recorded = pick(graphs)) {
    try {
      recorded?.graph.launch(onDevice());
    } catch (error) {
      if (error instanceof OutOfMemoryError) return;
      throw error;
    }
    for (const step of recorded?.steps ?? []) step();
  }

  const actions = [
    ...Array(4).fill([work.fill, work.write, work.copy, work.launch, launchGraph]).flat().map((call) => () => call()),
    ...[reading.read, reading.readAsync, reading.readAsync, reading.view],
    () => busy(onDevice(), delay() / 1000),
    () => free(pick(items)),
    ...Array(2).fill(() => tight.allocate(pick([2, 4, 6]) * MiB, onDevice()).free()),
    () => pick(items).buffer.prefetch?.(),
    function hold() {
      const { buffer, words } = pick(items);
      const stream = onDevice();
      const tag = random(1000);
      using held = buffer.hold?.({ stream });
      if (held === undefined) return;
      stampAt.launch({ grid: 1, block: 32, stream }, held.address, words.length, tag, delay());
      words.forEach((_, i) => words[i] = tag + i);
    },
    function subarray() {
      const parent = pick(items);
      const { words, offset, byteLength } = partOf(parent);
      const part = parent.buffer.subarray(offset, offset + byteLength);
      if (items.length >= MOST_BUFFERS) return;
      if (random(2) === 0) add(part, words, parent.root);
      else add(part.retain(), words);
    },
    ...Array(2).fill(() => {
      const origin = pick(own);
      if (graphs.length === MOST_GRAPHS) take(graphs).graph.close();
      capture = { streams: [origin], steps: [] };
      const graph = origin.capture(() => captureBody(origin), { memory: pick([memory, undefined]) });
      graphs.push({ graph, steps: capture.steps });
      capture = undefined;
    }),
    () => {
      if (random(3) > 0) return;
      take(own).close();
      own.push(device.createStream());
    },
  ];

  try {
    for (let step = 0; step < steps; step++) {
      while (items.length < 2 + seed % 4 + (seed % 5 === 0 ? 2 : 0)) await pick(allocations)();
      pick(actions)(step);
    }
    for (const item of items) reading.read(steps, item);
    await Promise.all(reads);
    checkPools(device);
  } finally {
    for (const resource of [...graphs.map(({ graph }) => graph), module, ...own]) resource.close();
  }
  return wrong;
}

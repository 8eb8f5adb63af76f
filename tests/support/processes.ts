// Other processes and Workers, which run one statement at a time for a test.
import assert from "node:assert/strict";
import { createInterface } from "node:readline";
import { Readable } from "node:stream";
import { ROOT } from "./contract.ts";

const PRELUDE = `import * as gpupool from "${ROOT}mod.ts";
Object.assign(globalThis, gpupool, { MiB: 2 ** 20 });
async function evaluate(code) {
  try {
    return { value: await (0, eval)(\`(async () => { \${code} })()\`) };
  } catch ({ name, message }) {
    return { error: { name, message } };
  }
}`;

const moduleUrl = (source) => `data:text/javascript,${encodeURIComponent(source)}`;

function unwrap({ value, error }) {
  if (error) throw Object.assign(new Error(), error);
  return value;
}

/** A process with only --allow-ffi. Its `run` takes a function's body; use `globalThis` to keep things. */
export function startProcess() {
  const source = `${PRELUDE}
    import { createInterface } from "node:readline";
    for await (const line of createInterface(process.stdin)) console.log(JSON.stringify(await evaluate(JSON.parse(line))));`;
  const args = ["run", "--no-config", "--allow-ffi", `--allow-read=${ROOT.pathname}`, moduleUrl(source)];
  const child = new Deno.Command(Deno.execPath(), { args, stdin: "piped", stdout: "piped" }).spawn();
  const writer = child.stdin.getWriter();
  const lines = createInterface(Readable.fromWeb(child.stdout))[Symbol.asyncIterator]();
  const tell = (code) => writer.write(new TextEncoder().encode(`${JSON.stringify(code)}\n`));
  const endings = {
    // With nothing more to read, it runs off its end, with all that it has still open.
    "exits": () => writer.close(),
    "crashes": () =>
      tell(`Deno.dlopen("libc.so.6", { raise: { parameters: ["i32"], result: "i32" } }).symbols.raise(6)`),
    "is killed": () => child.kill("SIGKILL"),
  };
  let ended = false;
  return {
    pid: child.pid,
    tell,
    async run(code) {
      await tell(code);
      return unwrap(JSON.parse((await lines.next()).value));
    },
    async end(how = "exits") {
      if (ended) return;
      ended = true;
      await endings[how]();
      assert.equal((await child.status).success, how === "exits");
      await writer.close().catch(() => {});
      while (!(await lines.next()).done);
    },
    async [Symbol.asyncDispose]() {
      await this.end("is killed");
    },
  };
}

export const ENDINGS = ["exits", "crashes", "is killed"];

/** The same for a Worker, where `posted` is the second argument of `run`. */
export function startWorker() {
  const source = `${PRELUDE}
    onmessage = async ({ data }) => (globalThis.posted = data.posted, postMessage(await evaluate(data.code)));`;
  const worker = new Worker(moduleUrl(source), { type: "module" });
  const tell = (code, posted) => worker.postMessage({ code, posted });
  const run = (code, posted) =>
    new Promise((resolve) => {
      worker.onmessage = ({ data }) => resolve(data);
      tell(code, posted);
    }).then(unwrap);
  const thread = run(`return Deno.readLinkSync("/proc/thread-self")`);
  return {
    tell,
    run: async (code, posted) => {
      await thread;
      return await run(code, posted);
    },
    /** Resolves once its thread has gone. */
    async end({ terminate = true } = {}) {
      const path = `/proc/${await thread}`;
      if (terminate) worker.terminate();
      await eventually(() => !Deno.readDirSync("/proc/self/task").some(({ name }) => path.endsWith(`/${name}`)));
    },
    async [Symbol.asyncDispose]() {
      await this.end();
    },
  };
}

/** Waits for something that another process, the kernel or a timer brings about. */
export async function eventually(holds, what = holds.toString(), milliseconds = 15_000) {
  for (let tries = 0; !await holds(); tries++) {
    assert.ok(tries < milliseconds / 5, `Never came true: ${what}`);
    await new Promise((resolve) => setTimeout(resolve, 5));
  }
}

/** What this process has open that sharing or a Worker's journal could have left. */
export function openSockets() {
  return [...Deno.readDirSync("/proc/self/fd")].flatMap(({ name }) => {
    try {
      return Deno.readLinkSync(`/proc/self/fd/${name}`).match(/^socket|gpupool-journal/) ?? [];
    } catch {
      return [];
    }
  }).sort();
}

export const NOT_LINUX = Deno.build.os !== "linux" && "needs Linux";

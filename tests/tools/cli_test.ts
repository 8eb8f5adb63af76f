import assert from "node:assert/strict";
import { dirname } from "node:path";
import { fileURLToPath } from "node:url";
import { cli } from "../support/cli.ts";
import { deno, DEVICE_BACKENDS, NO_GPU, ROOT, tempDir } from "../support/contract.ts";

const task = (...args) => deno(["task", "--quiet", ...args]);
const PEAK = 234_065_444;

Deno.test("replay runs a log or a pickle on every backend, on the device it finds", async () => {
  for (const [i, backend] of DEVICE_BACKENDS.entries()) {
    const { stdout, stderr } = await task(
      "replay",
      `tests/data/mlp.${i % 2 ? "pickle" : "csv"}`,
      "--json",
      "--backend",
      backend,
    );
    const result = JSON.parse(stdout || stderr);
    assert.deepEqual([result.device, result.peakRequestedBytes], [NO_GPU ? "simulated" : "cuda", PEAK]);
    assert.ok(result.peakReservedBytes >= PEAK && result.warmNsPerOp > 0);
    assert.equal("driverPeakReservedBytes" in result, !NO_GPU && backend === "mempool");
  }
});

Deno.test("replay --fit finds a limit that completes, and below the peak it says where it stopped", async () => {
  const replay = (...args) => cli("replay", "tests/data/mlp.csv", "--device", "simulated", "--json", ...args);
  const { leastLimitBytes } = JSON.parse((await replay("--fit")).stdout);
  assert.ok(leastLimitBytes >= PEAK && leastLimitBytes < 1.2 * PEAK);
  assert.equal(JSON.parse((await replay("--limit", `${leastLimitBytes}`)).stdout).completed, true);
  const { code, stdout, stderr } = await replay("--limit", "100MiB");
  const { operation, line, reason } = JSON.parse(stdout).outOfMemory;
  assert.deepEqual([code, line, reason], [1, operation + 1, "limit"]);
  assert.match(stderr, new RegExp(`operation ${operation} of \\d+ \\(line ${line}\\)[^]*cause is the limit`));
});

Deno.test("The limit that replay --fit prints completes every pass", async () => {
  for (const backend of ["mempool", "expandable"]) {
    const log = ["replay", "bench/traces/gnn-train.csv.gz", "--device", "simulated", "--backend", backend];
    const [, limit] = /Least limit +(\d+ MiB)/.exec((await cli(...log, "--fit")).stdout);
    const { code, stderr } = await cli(...log, "--limit", limit);
    assert.equal(code, 0, stderr);
  }
});

Deno.test("replay --fit also says what limit the request that failed would have needed", async () => {
  using dir = tempDir();
  const rows = ["Action,Pointer,Size", "allocate,0x100,8388608", "allocate failure,0,25165824", "free,0x100,8388608"];
  Deno.writeTextFileSync(`${dir.path}/failed.csv`, `${rows.join("\n")}\n`);
  const { stdout } = await cli("replay", `${dir.path}/failed.csv`, "--device", "simulated", "--fit", "--json");
  const { peakRequestedBytes, leastLimitBytes, leastLimitWithFailedBytes } = JSON.parse(stdout);
  const sizes = [peakRequestedBytes, leastLimitBytes, leastLimitWithFailedBytes];
  assert.deepEqual(sizes.map((bytes) => Math.floor(bytes / 2 ** 20)), [8, 8, 32]);
});

Deno.test("replay names a request that no one buffer can hold", async () => {
  using dir = tempDir();
  const replay = (action) => {
    Deno.writeTextFileSync(
      `${dir.path}/huge.csv`,
      `Action,Pointer,Size\nallocate,0x100,4\n${action},0x200,${2 ** 39}\n`,
    );
    return cli("replay", `${dir.path}/huge.csv`, "--device", "simulated", "--fit");
  };
  assert.match((await replay("allocate")).stderr, /^error: Stopped at .*line 3.*\nThe size of one buffer .*\n$/);
  assert.match((await replay("allocate failure")).stdout, /with the failed request +none fits/);
});

Deno.test("Commands that may read GPUPOOL_CONF follow it, and name a mistake in it", async () => {
  const replay = (GPUPOOL_CONF) =>
    deno([
      "run",
      "-A",
      "src/tools/cli/main.ts",
      "replay",
      "tests/data/mlp.csv",
      "--device",
      "simulated",
      "--fit",
      "--json",
    ], {
      env: { GPUPOOL_CONF },
    });
  assert.equal(JSON.parse((await replay("backend:malloc,initialSize:1GiB")).stdout).backend, "malloc");
  assert.match((await replay("limit:lots")).stderr, /^error: limit in GPUPOOL_CONF .*\n$/);
  assert.match((await replay("limit:1MiB,initialSize:1GiB")).stderr, /^error: initialSize .* from GPUPOOL_CONF\)\n$/);
});

Deno.test("report writes beside where it was typed, and never over its input", async () => {
  using dir = tempDir();
  Deno.copyFileSync(new URL("../data/mlp.csv", import.meta.url), `${dir.path}/run.csv`);
  const report = (...args) =>
    deno(["run", "-A", "src/tools/cli/main.ts", "report", "run.csv", ...args], { env: { INIT_CWD: dir.path } });
  assert.match((await report()).stdout, /Peak live: 223.22 MiB[^]*Wrote run.html/);
  assert.match(Deno.readTextFileSync(`${dir.path}/run.html`), /^<!doctype html>/);
  assert.match((await report("--out=--odd.html")).stdout, /Wrote --odd.html/);
  const writeTo = (out) => cli("report", `${dir.path}/run.csv`, "--out", `${dir.path}/${out}`);
  assert.match((await writeTo("./run.csv")).stderr, /would overwrite/);
  Deno.linkSync(`${dir.path}/run.csv`, `${dir.path}/hard.html`);
  Deno.symlinkSync(`${dir.path}/hard.html`, `${dir.path}/soft.html`);
  for (const link of ["hard.html", "soft.html"]) assert.match((await writeTo(link)).stderr, /would overwrite/);
  assert.match(Deno.readTextFileSync(`${dir.path}/run.csv`), /^Thread,Time/);
  assert.match((await writeTo("run.html")).stdout, /Wrote .*run.html/);
  assert.match((await writeTo("no/such.html")).stderr, /Cannot write .*no.such.html/);
});

Deno.test("report and replay read a profiler's trace", async () => {
  using dir = tempDir();
  const file = "tests/data/mlp.pt.trace.json.gz";
  const report = JSON.parse((await task("report", file, "--json", "--out", `${dir.path}/page.html`)).stdout);
  assert.deepEqual([report.peakRequestedBytes, report.peakReservedBytes], [197_100_544, 213_909_504]);
  const replay = JSON.parse((await cli("replay", file, "--json", "--device", "simulated")).stdout);
  assert.deepEqual([replay.completed, replay.peakRequestedBytes], [true, 197_100_544]);
});

Deno.test("A recording may come through a pipe, which can be read only once", async () => {
  using dir = tempDir();
  const pipeline = 'cat tests/data/mlp.csv | "$0" run -A src/tools/cli/main.ts report /dev/stdin --json --out "$1"';
  const args = ["-c", pipeline, Deno.execPath(), `${dir.path}/page.html`];
  const { stdout } = await new Deno.Command("sh", { args }).output();
  assert.equal(JSON.parse(new TextDecoder().decode(stdout)).peakRequestedBytes, PEAK);
});

Deno.test("No control character in a file's name or contents reaches the terminal", async () => {
  using dir = tempDir();
  const odd = "\x1b[2J\x07\x7f\x9b\u202e\u2066\u2028\r\nforged %s";
  const file = `${dir.path}/${odd}.json`;
  const events = [{ action: "alloc", addr: 256, size: 8 }, { action: odd }];
  Deno.writeTextFileSync(file, JSON.stringify({ segments: [], device_traces: [events] }));
  Deno.writeTextFileSync(`${dir.path}/damaged.json`, `{"a": ${odd}`);
  const runs = [
    await cli("report", file, "--out", `${file}.html`, "--json"),
    await cli("report", file, "--out", `${file}.html`),
    await cli("replay", file, "--device", "simulated"),
    await cli("report", file, "--out", file),
    await cli("report", file, "--out", `${file}/page.html`),
    await cli("report", `${file}.absent`),
    await cli("report", `${dir.path}/damaged.json`),
    await cli("report", `--${odd}`),
    await deno(["run", "--no-prompt", "src/tools/cli/main.ts", "report", file]),
  ];
  assert.deepEqual(runs.map(({ code }) => code), [0, 0, 0, 2, 1, 1, 1, 2, 1]);
  for (const { stdout, stderr } of runs) {
    assert.match(stdout + stderr, /\\u001b\[2J/);
    assert.doesNotMatch(stdout + stderr, /[^\n -~×µ…]|^\s*forged/m);
  }
  const { out, notes } = JSON.parse(runs[0].stdout);
  assert.deepEqual([out, notes], [`${file}.html`, [`Events with unknown actions, left out: ${JSON.stringify(odd)}.`]]);
});

Deno.test("Only reading a log or a pickle needs an npm package", async () => {
  using dir = tempDir();
  const offline = (...args) =>
    deno(["run", "-A", "--cached-only", "src/tools/cli/main.ts", ...args], { env: { DENO_DIR: dir.path } });
  assert.match((await offline("--help")).stdout, /^Usage/);
  assert.match((await offline("doctor")).stdout, /^gpupool /);
  assert.match((await offline("churn", "--steps", "2", "--width", "32")).stdout, /identical/);
  assert.match((await offline("replay", "tests/data/mlp.pt.trace.json.gz")).stdout, /Peak live +187.97 MiB/);
  assert.match((await offline("replay", "tests/data/mlp.csv")).stderr, /Reading a log needs the npm package d3-dsv/);
});

Deno.test("Commands name a bad file or argument, with no stack trace", async () => {
  for (
    const [args, words] of [
      [["replay"], /FILE is missing/],
      [["replay", "absent.csv"], /absent.csv: there is no such file/],
      [["replay", "tests"], /It is a folder/],
      [["replay", "tests/data/mlp.csv", "--limit", "big"], /--limit .* not "big"/],
      [["report", "tests/data/mlp.csv", "--out", "--json"], /--out needs a value/],
      [["report", "tests/data/mlp.csv", "--gpu", "3"], /GPU 3 cannot be chosen/],
      [["churn", "--steps", "1.2.3"], /--steps .* not "1.2.3"/],
      [["report", "LICENSE"], /not an RMM log/],
      [["churn", "--fragmentation", "--steps", "2"], /--steps does not apply/],
    ]
  ) {
    const { code, stderr } = await cli(...args);
    assert.notEqual(code, 0);
    assert.match(stderr, words);
    assert.doesNotMatch(stderr, /\n +at /);
  }
});

Deno.test("churn --fragmentation shows that only expandable survives", async () => {
  const { backends } = JSON.parse((await task("churn", "--fragmentation", "--json")).stdout);
  for (const { backend, served, survivorsIntact, before, outOfMemory } of backends) {
    assert.deepEqual([served, survivorsIntact, before], [backend === "expandable", true, "#...".repeat(32)]);
    if (!served) assert.match(outOfMemory.message, /fragmentation.*backend: "expandable"/);
  }
});

Deno.test("churn --fragmentation stages the same scene whatever GPUPOOL_CONF says", async () => {
  const show = (GPUPOOL_CONF) =>
    deno(["run", "-A", "src/tools/cli/main.ts", "churn", "--fragmentation", "--device", "simulated"], {
      env: { GPUPOOL_CONF },
    });
  const plain = await show("");
  assert.match(plain.stdout, /The cause is fragmentation/);
  assert.deepEqual(await show("debug:true,initialSize:1GiB,limit:2GiB,backend:malloc,history:stacks"), plain);
});

Deno.test("doctor lists the GPU's backends, or says what is missing", async () => {
  const { code, stdout } = await task("doctor");
  assert.equal(code, NO_GPU ? 1 : 0);
  assert.match(
    stdout,
    NO_GPU ? /CUDA: no (driver|library|gpu)[^]*Tried:/ : /runtime: .*CUDA \d[^]*GPU 0: [^]*expandable: works/,
  );
});

Deno.test("The replay command that a report prints runs as printed, from any folder", async () => {
  using dir = tempDir();
  Deno.copyFileSync(new URL("../data/mlp.csv", import.meta.url), `${dir.path}/it's a log.csv`);
  const main = fileURLToPath(new URL("src/tools/cli/main.ts", ROOT));
  // As under another project's task, which has changed its folder.
  const options = { cwd: dir.path, env: { INIT_CWD: "/" } };
  const { stdout } = await deno(["run", "-A", main, "report", "it's a log.csv"], options);
  const [command] = stdout.match(/deno run .*/);
  const env = { PATH: `${dirname(Deno.execPath())}:${Deno.env.get("PATH")}` };
  const ran = new Deno.Command("sh", { args: ["-c", command], cwd: "/", env }).outputSync();
  assert.match(new TextDecoder().decode(ran.stdout), /backend expandable[^]*Least limit/);
});

// examples/data_parallel.ts. With one GPU, its ranks share that.
import assert from "node:assert/strict";
import { deno, DEVICE_BACKENDS, NO_GPU, ROOT, testUnless } from "../support/contract.ts";
import { eventually } from "../support/processes.ts";
import { findNccl } from "../support/toolkits.ts";

const RUN = ["run", "-A", "examples/data_parallel.ts"];
const NCCL_LIBRARY = NO_GPU ? undefined : findNccl();
const cannot = NO_GPU ?? (!NCCL_LIBRARY && "no NCCL");

async function train(...flags) {
  const { code, stdout, stderr } = await deno([...RUN, "--steps", "60", ...flags], { env: { NCCL_LIBRARY } });
  assert.equal(code, 0, stderr);
  const all = (pattern) => [...stdout.matchAll(pattern)].map(([, figure]) => Number(figure));
  return { losses: all(/loss (\S+)/g), norms: all(/norm is (\S+)/g) };
}

let alone;

for (const backend of DEVICE_BACKENDS) {
  testUnless(cannot, `Two ranks learn what one process does [cuda, ${backend}]`, async () => {
    const one = await (alone ??= train("--ranks", "1"));
    const two = await train("--ranks", "2", "--backend", backend);
    assert.ok(one.losses.at(-1) < one.losses[0] / 4, `${one.losses}`);
    assert.deepEqual([two.losses.length, two.norms.length, two.norms[0]], [3, 2, two.norms[1]]);
    const expected = [...one.losses, one.norms[0]];
    [...two.losses, two.norms[0]].forEach((figure, i) => assert.ok(Math.abs(figure / expected[i] - 1) < 1e-3));
  });
}

/** Starts ranks as another launcher would. */
function launch(count) {
  const listener = Deno.listen({ hostname: "127.0.0.1", port: 0 });
  const MASTER_PORT = `${listener.addr.port}`;
  listener.close();
  return Array.from({ length: count }, (_, rank) => {
    const place = {
      RANK: `${rank}`,
      LOCAL_RANK: `${rank}`,
      WORLD_SIZE: `${count}`,
      MASTER_ADDR: "127.0.0.1",
      MASTER_PORT,
    };
    const options = { args: [...RUN, "--steps", "100000000"], cwd: ROOT, stdout: "piped", stderr: "piped" };
    const child = new Deno.Command(Deno.execPath(), { ...options, env: { ...place, NCCL_LIBRARY } }).spawn();
    const seen = { child, stdout: "", stderr: new Response(child.stderr).text() };
    child.stdout.pipeThrough(new TextDecoderStream()).pipeTo(
      new WritableStream({ write: (text) => void (seen.stdout += text) }),
    );
    return seen;
  });
}

for (const victim of [0, 2]) {
  testUnless(cannot, `When rank ${victim} of 3 is killed, the others end with an error [cuda]`, async () => {
    const ranks = launch(3);
    const killAll = () => ranks.forEach(({ child }) => tryKill(child));
    const giveUp = setTimeout(killAll, 90_000);
    try {
      await eventually(() => ranks[0].stdout.includes("step 50"), "training", 60_000);
      ranks[victim].child.kill("SIGKILL");
      for (const [rank, { child, stderr }] of ranks.entries()) {
        const [{ code }, said] = await Promise.all([child.status, stderr]);
        if (rank !== victim) {
          assert.deepEqual(
            [code, /^error in rank \d: (Rank \d has died|(NCCL|nccl\w+) failed)/m.test(said)],
            [1, true],
            said,
          );
        }
      }
    } finally {
      clearTimeout(giveUp);
      killAll();
    }
  });
}

function tryKill(child) {
  try {
    child.kill("SIGKILL");
  } catch {
    // It has ended already.
  }
}

Deno.test("A launcher's variables that are missing or wrong are named", async () => {
  const whole = { RANK: "2", LOCAL_RANK: "0", WORLD_SIZE: "2", MASTER_ADDR: "127.0.0.1", MASTER_PORT: "1" };
  for (
    const [env, message] of [[{ RANK: "0" }, /Missing: WORLD_SIZE, LOCAL_RANK/], [
      whole,
      /RANK must be .* from 0 to 1, not "2"/,
    ]]
  ) {
    const { code, stderr } = await deno(RUN, { env });
    assert.equal(code, 1);
    assert.match(stderr, message);
  }
});

// Trains one network with one process for each GPU. Each takes a slice of the batch, and NCCL adds up their gradients
// where they lie: in a pool's buffer, on the pool's stream.
//
//   deno run -A examples/data_parallel.ts [--ranks N] [--steps N] [--backend NAME]
//   torchrun --no-python --nproc-per-node 8 deno run -A examples/data_parallel.ts
import { parseArgs } from "node:util";
import { deviceCount, MemoryPool, type MemoryPoolOptions, openDevice } from "../mod.ts";
import { type Place, placeFromEnvironment, startRanks, wholeNumber } from "./data_parallel/launch.ts";
import { Model } from "./data_parallel/model.ts";
import { Communicator, newUniqueId, shareOneGpu } from "./data_parallel/nccl.ts";
import { Rendezvous } from "./data_parallel/rendezvous.ts";

async function train(place: Place, steps: number, options: MemoryPoolOptions): Promise<void> {
  const { rank, worldSize, localRank, onOneMachine } = place;
  const gpus = Math.max(1, deviceCount());
  if (onOneMachine && worldSize > gpus) shareOneGpu(rank);
  using device = openDevice(onOneMachine ? localRank % gpus : localRank);
  using pool = new MemoryPool(device, options);
  using stream = device.createStream();
  using rendezvous = await Rendezvous.meet(place, newUniqueId);
  // It is declared last, and so is aborted first: closing the others waits for the GPU, which may be waiting for a rank.
  using nccl = await Communicator.join(device, place, rendezvous);
  const model = new Model(device, pool, stream);

  for (let step = 1; step <= steps; step++) {
    using gradients = model.gradients(step, place);
    await nccl.allReduce(gradients);
    model.update(gradients);
    // Never read(): a thread that blocks on the GPU cannot notice that a rank has died.
    const loss = await nccl.unlessFailed(model.loss(gradients));
    if (rank === 0 && (step === 1 || step % 50 === 0 || step === steps)) console.log(`step ${step}: loss ${loss}`);
  }
  console.log(`rank ${rank} of ${worldSize}: the weights' norm is ${await nccl.unlessFailed(model.norm())}`);
  await nccl.finish();
  await rendezvous.leave();
}

try {
  const text = { type: "string" } as const;
  const { values: flags } = parseArgs({ args: Deno.args, options: { ranks: text, steps: text, backend: text } });
  const place = placeFromEnvironment();
  const steps = wholeNumber("--steps", flags.steps ?? "200", 1);
  if (place !== undefined) await train(place, steps, { backend: flags.backend as MemoryPoolOptions["backend"] });
  else {
    const ranks = wholeNumber("--ranks", flags.ranks ?? `${Math.max(2, deviceCount())}`, 1);
    Deno.exitCode = await startRanks(ranks, ["run", "-A", import.meta.url, ...Deno.args]);
  }
} catch (error) {
  const rank = Deno.env.get("RANK");
  console.error(`error${rank === undefined ? "" : ` in rank ${rank}`}: ${(error as Error).message}`);
  // A connection that is still being made would keep the process waiting.
  Deno.exit(1);
}

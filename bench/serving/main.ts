// deno task bench:serving: what the calls for serving a model cost, each beside the plain way in the same run.
import { device, noGpu } from "../device.ts";
import { graphTable } from "./graphs.ts";
import { latencyTable } from "./latency.ts";
import { resizeTable } from "./resize.ts";
import { sleepTable } from "./sleep.ts";

if (noGpu) console.log("Skipped: these figures mean something only on a GPU.");
else {
  console.log(device.name);
  for (const table of [graphTable, resizeTable, sleepTable, latencyTable]) console.log(`\n${await table(device)}`);
}

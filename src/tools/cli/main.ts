/**
 * gpupool's command line. Run it with `--help` for the commands.
 *
 * ```sh
 * deno run --allow-ffi jsr:@gpupool/cuda/cli churn
 * ```
 *
 * @module
 */

import { runCommand } from "./commands.ts";

if (import.meta.main) Deno.exitCode = await runCommand(Deno.args) || Deno.exitCode;

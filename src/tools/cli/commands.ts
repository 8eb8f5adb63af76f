// Chooses the command, and turns its failure into a message and an exit code.
import { CudaError, CudaUnavailableError } from "../../../ffi/errors.ts";
import { show } from "../../util/check.ts";
import { ConfError } from "../../pool/conf.ts";
import { OutOfMemoryError } from "../../allocator/out_of_memory.ts";
import { churn } from "./churn/command.ts";
import { type Command, Failure, UsageError } from "./flags.ts";
import { doctor } from "./doctor.ts";
import { linesOf, print, printError } from "./output.ts";
import { replay } from "./replay.ts";
import { report } from "./report.ts";
import { VERSION } from "./version.ts";

const COMMANDS: Record<string, Command> = { churn, replay, report, doctor };

/** Errors that are no fault of the program's need no stack trace. */
function describeError(error: unknown): readonly string[] {
  if (error instanceof UsageError) return [error.message, "See --help."];
  if (error instanceof Failure) return error.lines;
  // These messages quote the user's input, so a line end in them is escaped.
  if (error instanceof ConfError || error instanceof Deno.errors.NotCapable) return [error.message];
  if (error instanceof CudaError || error instanceof CudaUnavailableError || error instanceof OutOfMemoryError) {
    return linesOf(error.message);
  }
  // Indented, so that a quoted line cannot pass for the program's own.
  return ["gpupool itself failed:", ...linesOf(Deno.inspect(error)).map((line) => `  ${line}`)];
}

const HELP = `Usage: gpupool COMMAND [FLAGS]

${Object.entries(COMMANDS).map(([name, { summary }]) => `  ${name.padEnd(8)} ${summary}`).join("\n")}

Each command takes --help. --version prints the version.`;

/** Returns the exit code. */
export async function runCommand([name, ...args]: string[]): Promise<number> {
  const command = Object.hasOwn(COMMANDS, name) ? COMMANDS[name] : undefined;
  try {
    if (name === undefined || name === "help" || [name, ...args].some((arg) => arg === "--help" || arg === "-h")) {
      print(linesOf(command?.help ?? HELP));
    } else if (name === "--version") print([`gpupool ${VERSION}`]);
    else if (command === undefined) throw new UsageError(`Unknown command ${show(name)}`);
    // `deno task churn -- --json` passes the dashes on.
    else await command.run(args[0] === "--" ? args.slice(1) : args);
    return 0;
  } catch (error) {
    const [first, ...rest] = describeError(error);
    printError([`error: ${first}`, ...rest]);
    return error instanceof UsageError ? 2 : 1;
  }
}

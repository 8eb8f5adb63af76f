import { format } from "node:util";
import { runCommand } from "../../src/tools/cli/commands.ts";

/** Runs a command in this process, which is far quicker than starting one. Only one may run at a time. */
export async function cli(...args) {
  const { log, error } = console;
  const result = { stdout: "", stderr: "" };
  console.log = (...parts) => result.stdout += `${format(...parts)}\n`;
  console.error = (...parts) => result.stderr += `${format(...parts)}\n`;
  try {
    const code = await runCommand(args);
    return { code, ...result };
  } finally {
    Object.assign(console, { log, error });
  }
}

/** The oldest that CI runs, and the first whose TypeScript (5.7) has generic typed arrays, which gpupool's types use. */
const OLDEST_DENO = { major: 2, minor: 2 };

export function checkRuntime(version: string = Deno.version.deno): void {
  const [major, minor] = version.split(".").map(Number);
  if ((major - OLDEST_DENO.major || minor - OLDEST_DENO.minor) >= 0) return;
  const oldest = `${OLDEST_DENO.major}.${OLDEST_DENO.minor}`;
  throw new Error(`gpupool needs Deno ${oldest} or later, and this is ${version}. Run \`deno upgrade\`.`);
}

/** Before this, Deno can free a buffer under a nonblocking call, and `compile` and `openShared` crash. */
const OLDEST_DENO = "2.7.6";

/** `version` is undefined under Node and Bun, which have no `Deno.dlopen`. */
export function checkRuntime(version: string | undefined = globalThis.Deno?.version.deno): void {
  const needs = `gpupool needs Deno ${OLDEST_DENO} or later`;
  if (version === undefined) throw new Error(`${needs}, and does not run under Node or Bun. See https://deno.com.`);
  if (version.localeCompare(OLDEST_DENO, "en", { numeric: true }) >= 0) return;
  throw new Error(`${needs}, and this is ${version}. Run \`deno upgrade\`.`);
}

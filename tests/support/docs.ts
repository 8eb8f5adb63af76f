import { NO_GPU, ROOT } from "./contract.ts";

/** The guide's steps are one program. */
export function examplesIn(page) {
  const blocks = [...Deno.readTextFileSync(new URL(page, ROOT)).matchAll(/^```ts\r?\n([^]*?)^```/gm)];
  const examples = blocks.map(([, code]) => code);
  return page === "docs/guide.md" ? [examples.join("\n")] : examples;
}

/** An example as it runs here: on a simulated device if there is no GPU. */
export function onThisDevice(code) {
  if (!NO_GPU || !code.includes("openDevice()") || code.includes("createSimulatedDevice")) return code;
  return `import { createSimulatedDevice } from "@gpupool/cuda/testing";\n` +
    code.replaceAll("openDevice()", "(void openDevice, createSimulatedDevice())");
}

export const PAGES = [
  "CONTRIBUTING.md",
  "CHANGELOG.md",
  "README.md",
  ...[...Deno.readDirSync(new URL("docs", ROOT))].map(({ name }) => `docs/${name}`),
].filter((page) => page.endsWith(".md"));

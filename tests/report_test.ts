import assert from "node:assert/strict";
import { pathToFileURL } from "node:url";
import { MemoryPool } from "../mod.ts";
import { createReport } from "../src/trace/report.ts";
import { MiB, simulated, tempDir, testUnless } from "./support/contract.ts";
import { findProgram } from "./support/toolkits.ts";

const executablePath = ["chromium", "chromium-browser", "google-chrome"].map(findProgram).find(Boolean);

/** Opens a page, and checks that it raises no error and loads nothing. */
async function inBrowser(html, body) {
  using dir = tempDir();
  Deno.writeTextFileSync(`${dir.path}/report.html`, html);
  const { chromium } = await import("playwright-core"), browser = await chromium.launch({ executablePath });
  try {
    const page = await browser.newPage(), trouble = [], url = pathToFileURL(`${dir.path}/report.html`).href;
    page.on("pageerror", (error) => trouble.push(error.message));
    page.on("request", (request) => request.url() === url || trouble.push(request.url()));
    await page.goto(url);
    await body(page);
    assert.deepEqual(trouble, []);
  } finally {
    await browser.close();
  }
}

const noBrowser = !executablePath && "no Chromium";
const HOSTILE = `</script><img src=x onerror="document.title='owned'"><!-- \u2028 $& "`;

testUnless(noBrowser, "The report shows the peak, any moment and the failure, and keeps labels as text", async () => {
  using device = simulated();
  const pool = new MemoryPool(device, { limit: "16MiB", initialSize: "16MiB", history: { stacks: true } });
  const buffers = [HOSTILE, "activations", "weights", "activations"].map((label) =>
    Object.assign(pool.allocate(4 * MiB), { label })
  );
  for (const i of [1, 3]) buffers[i].free();
  assert.throws(() => pool.allocate(8 * MiB));
  await inBrowser(await createReport(pool.snapshot(), { title: HOSTILE }), async (page) => {
    const text = (selector) => page.locator(selector).first().textContent();
    assert.equal(await text("h1"), HOSTILE);
    assert.equal(await page.locator("img").count(), 0);
    assert.match(await text(".failure"), /fragmentation: 8.00 MiB .* largest hole was 4.00 MiB/);
    assert.match(await text("#moment"), /8.00 MiB live in 2 buffers.*largest hole 4.00 MiB/);
    assert.equal(await text("#labels tr"), "8.00 MiB50.0%2activations");
    assert.match(await text("#sites"), /report_test.ts:\d+/);
    await page.getByRole("button", { name: "Peak" }).click();
    assert.match(await text("#moment"), /16.00 MiB live in 4 buffers.*largest hole 0 B/);
    await page.locator("#slider").fill("2");
    assert.match(await text("#moment"), /4.00 MiB live in 1 buffer,/);
    await page.locator("#map").hover({ position: { x: 5, y: 5 } });
    assert.ok((await text("#tip")).startsWith(HOSTILE));
    const colours = await page.evaluate(`["chart", "map"].map((id) => {
      const canvas = document.getElementById(id);
      return new Set(new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer)).size;
    })`);
    assert.ok(colours.every((count) => count >= 3));
  });
});

testUnless(noBrowser, "The report opens a log of 100,000 events, and an empty snapshot", async () => {
  const log = Deno.readFileSync(new URL("../bench/traces/llama-decode.csv.gz", import.meta.url));
  await inBrowser(await createReport(log), async (page) => {
    assert.match(await page.locator("#figures").textContent(), /Peak live1.95 GiBPeak reserved \(estimate\)/);
    assert.match(await page.locator("#moment").textContent(), /1.95 GiB live/);
  });
  await inBrowser(await createReport(new MemoryPool(simulated()).snapshot()), async (page) => {
    assert.match(await page.locator("#moment").textContent(), /0 B live in 0 buffers/);
  });
});

Deno.test("createReport refuses what is not a recording", async () => {
  for (
    const [source, shown] of [["run.csv", '"run.csv"'], [{}, "an object"], [null, "null"], [
      new ArrayBuffer(4),
      "an ArrayBuffer",
    ]]
  ) {
    await assert.rejects(createReport(source), {
      name: "TypeError",
      message: new RegExp(`takes a snapshot .* not ${shown}$`),
    });
  }
  await assert.rejects(createReport(new TextEncoder().encode("{}")), /not a memory snapshot/);
  await assert.rejects(createReport(new Uint8Array(), { titel: "" }), /"titel"/);
});

import assert from "node:assert/strict";
import { MemoryPool } from "../mod.ts";
import { createReport } from "../src/trace/report.ts";
import { MiB, simulated, testUnless } from "./support/contract.ts";
import { launchBrowser, NO_BROWSER } from "./support/browser.ts";

const HOSTILE = `</script><img src=x onerror="document.title='owned'"><!-- \u2028 $& "`;

testUnless(NO_BROWSER, "The report keeps labels as text", async () => {
  using device = simulated();
  await using browser = await launchBrowser();
  const pool = new MemoryPool(device, { history: true });
  pool.allocate(MiB).label = HOSTILE;
  await browser.open(await createReport(pool.snapshot(), { title: HOSTILE }), async (page) => {
    assert.equal(await page.locator("h1").textContent(), HOSTILE);
    assert.equal(await page.locator("img").count(), 0);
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

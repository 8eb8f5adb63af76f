import assert from "node:assert/strict";
import { pathToFileURL } from "node:url";
import { tempDir } from "./contract.ts";
import { findProgram } from "./toolkits.ts";

const executablePath = ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"].map(findProgram)
  .find(Boolean);

export const NO_BROWSER = !executablePath && "no Chromium";

/** Starts Chromium. Its `open` shows a report, and checks that the page raises no error and loads nothing. */
export async function launchBrowser() {
  const { chromium } = await import("playwright-core");
  const browser = await chromium.launch({ executablePath });
  return {
    async open(html, body, options = {}) {
      using dir = tempDir();
      Deno.writeTextFileSync(`${dir.path}/report.html`, html);
      await using page = await browser.newPage({ viewport: { width: 1280, height: 1200 }, ...options });
      const trouble = [];
      const url = pathToFileURL(`${dir.path}/report.html`).href;
      page.setDefaultTimeout(15_000);
      page.on("pageerror", (error) => trouble.push(error.stack));
      page.on("request", (request) => request.url() === url || trouble.push(request.url()));
      await page.goto(url);
      await page.locator("#status").waitFor({ state: "hidden" }).catch((error) => assert.fail(trouble[0] ?? error));
      await body(page);
      assert.deepEqual(trouble, []);
    },
    [Symbol.asyncDispose]: () => browser.close(),
  };
}

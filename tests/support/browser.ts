import assert from "node:assert/strict";
import { pathToFileURL } from "node:url";
import { tempDir } from "./contract.ts";
import { findProgram } from "./toolkits.ts";

/** Each browser's program, if it is installed. */
export const BROWSERS = {
  Chromium: ["chromium-headless-shell", "chromium", "chromium-browser", "google-chrome"].map(findProgram).find(Boolean),
  Firefox: ["firefox-esr", "firefox"].map(findProgram).find(Boolean),
};

/** Starts a browser. Its `open` shows a report, and checks that the page raises no error and loads nothing. */
export async function launchBrowser(name) {
  const { chromium, firefox } = await import("playwright-core");
  const executablePath = BROWSERS[name];
  // This channel drives a stock Firefox, through WebDriver BiDi.
  const browser =
    await (name === "Firefox"
      ? firefox.launch({ executablePath, channel: "moz-firefox" })
      : chromium.launch({ executablePath }));
  return {
    async open(html, body, options = {}) {
      using dir = tempDir();
      Deno.writeTextFileSync(`${dir.path}/report.html`, html);
      await using page = await browser.newPage({ viewport: { width: 1280, height: 1200 }, ...options });
      const trouble = [];
      const url = pathToFileURL(`${dir.path}/report.html`).href;
      page.setDefaultTimeout(15_000);
      page.on("pageerror", (error) => trouble.push(error.stack));
      page.on("request", (request) => request.url().split("#")[0] === url || trouble.push(request.url()));
      await page.goto(url);
      await page.locator("#status").waitFor({ state: "hidden" }).catch((error) => assert.fail(trouble[0] ?? error));
      await body(page);
      assert.deepEqual(trouble, []);
    },
    [Symbol.asyncDispose]: () => browser.close(),
  };
}

import assert from "node:assert/strict";
import { existsSync } from "node:fs";
import { ROOT } from "../support/contract.ts";
import { PAGES } from "../support/docs.ts";

Deno.test("Every link in the docs leads somewhere", () => {
  const broken = PAGES.flatMap((page) => {
    const url = new URL(page, ROOT);
    const links = [...Deno.readTextFileSync(url).matchAll(/\]\((?!https?:|#)([^)#]+)/g)];
    return links.filter(([, target]) => !existsSync(new URL(target, url))).map(([, target]) => `${page}: ${target}`);
  });
  assert.deepEqual(broken, []);
});

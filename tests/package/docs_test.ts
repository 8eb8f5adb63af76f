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

Deno.test("Every link to a heading finds it", () => {
  const anchorsOf = (url) =>
    [...Deno.readTextFileSync(url).matchAll(/^#+ (.*)/gm)]
      .map(([, heading]) => heading.toLowerCase().replace(/[^\w -]/g, "").replaceAll(" ", "-"));
  const broken = PAGES.flatMap((page) => {
    const url = new URL(page, ROOT);
    const links = [...Deno.readTextFileSync(url).matchAll(/\]\((?!https?:)([^)#]*)#([^)]+)\)/g)];
    return links.filter(([, target, anchor]) => !anchorsOf(new URL(target, url)).includes(anchor))
      .map(([, target, anchor]) => `${page}: ${target}#${anchor}`);
  });
  assert.deepEqual(broken, []);
});

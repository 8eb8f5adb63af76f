// The report's page, in a real browser.
import assert from "node:assert/strict";
import { MemoryPool } from "../../mod.ts";
import { PALETTE } from "../../src/tools/report/page/colours.ts";
import { renderReport } from "../../src/tools/report/render.ts";
import { createReport } from "../../src/tools/trace/report.ts";
import { BROWSERS, launchBrowser } from "../support/browser.ts";
import { GiB, KiB, MiB, simulated, testUnless } from "../support/contract.ts";
import { FakeTorch, sample, stack } from "../support/recordings.ts";

const PHONE = { viewport: { width: 380, height: 800 }, hasTouch: true, isMobile: true };

const browsers = {};
Deno.test.afterAll(() => Promise.all(Object.values(browsers).map(async (each) => (await each)[Symbol.asyncDispose]())));

/** `source` gives a page, or what `createReport` takes. */
function pageTest(name, source, body, options) {
  for (const [browser, program] of Object.entries(BROWSERS)) {
    const unsupported = browser === "Firefox" && (options?.hasTouch || options?.colorScheme) &&
      "Playwright cannot send Firefox touches or a theme";
    testUnless(!program ? `no ${browser}` : unsupported, `${name} [${browser}]`, async () => {
      const given = await source();
      const html = typeof given === "string" ? given : await createReport(given);
      await (await (browsers[browser] ??= launchBrowser(browser))).open(
        html,
        (page) => body(page, helpersFor(page)),
        options,
      );
    });
  }
}

function helpersFor(page) {
  const text = async (selector) => (await page.locator(selector).first().innerText()).replace(/\s+/g, " ").trim();
  const chartBox = () => page.locator("#chart .u-over").boundingBox();
  return {
    text,
    chartBox,
    rows: async (selector = ".holder") =>
      (await page.locator(`#table ${selector}`).allInnerTexts()).map((row) => row.replace(/\s+/g, " ").trim()),
    press: (name) => page.getByRole("button", { name, exact: true }).click(),
    moment: async () => Number(await page.locator("#slider").inputValue()),
    /** The point of the chart at a share of its width. */
    async point(share) {
      const { x, y, width, height } = await chartBox();
      return [x + share * width, y + height / 2];
    },
    /** How many pixels a canvas has of each colour that is not see-through. */
    colours: (selector) =>
      page.locator(selector).evaluate((canvas) => {
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        const counts = {};
        for (let i = 0; i < data.length; i += 4) {
          const colour = `#${((1 << 24) + (data[i] << 16) + (data[i + 1] << 8) + data[i + 2]).toString(16).slice(1)}`;
          if (data[i + 3] === 255) counts[colour] = (counts[colour] ?? 0) + 1;
        }
        return counts;
      }),
  };
}

/** A log of 40,000 events, where the one that is a fifth of the way along is a spike, and a later one is the peak. */
function spikyLog() {
  const size = (i) => i === 4000 ? 50 * MiB : i === 16_000 ? 90 * MiB : MiB + i % 5;
  const rows = Array.from({ length: 20_000 }, (_, i) => `allocate,0x7f0000000000,${size(i)}\nfree,0x7f0000000000,0\n`);
  return new TextEncoder().encode(`Action,Pointer,Size\n${rows.join("")}`);
}

/** Weights, then three steps that each leak a buffer. */
function leakingJob() {
  const torch = new FakeTorch();
  const forward = (caller) => stack("forward model.py:12", caller, "main train.py:40");
  torch.allocate(64 * MiB, { frames: stack("load model.py:3"), label: "weights" });
  torch.allocate(8 * MiB + 1, { frames: forward("train train.py:20"), label: "hidden", stream: 7, segment: 10 * MiB });
  torch.allocate(4 * MiB, { frames: forward("evaluate train.py:30"), label: "logits" });
  for (let step = 0; step < 3; step++) torch.allocate(2 * MiB, { frames: stack("remember cache.py:9") });
  return torch.snapshot();
}

pageTest(
  "The page opens at the failure, and the table follows the moment",
  () => sample("oom-after-peak.pickle"),
  async (page, { text, rows, press }) => {
    assert.match(
      await text("#verdict"),
      /^Out of memory: a limit .* cap on the process.*set_per_process_memory_fraction/,
    );
    assert.match(await text("#figures"), /Peak live 900.00 MiB .* Fits in \(simulated\) 1,100 MiB/);
    assert.match(await text("#failure-here"), /next_batch/);
    assert.deepEqual(await rows(), ["leaky_cache tools/record_samples.py:20 600.00 MiB 100.0% 10"]);
    assert.deepEqual(await page.locator(".mark span").allInnerTexts(), ["Peak", "Out of memory"]);
    await press("Peak");
    assert.deepEqual(await rows(), ["warm_up tools/record_samples.py:19 900.00 MiB 100.0% 1"]);
    assert.equal(await page.locator("#failure-here").isVisible(), false);
    await press("Start");
    assert.deepEqual(await rows("tfoot tr"), ["Nothing is live 0 B 0.0% 0"]);
  },
);

pageTest("Pointing near a spike reads it, and picking lands on it", spikyLog, async (page, { text, moment, point }) => {
  const [x, y] = await point(0.2);
  await page.mouse.move(x + 3, y);
  assert.match(await text("#readout"), /^Live 50.00 MiB .* at event 8,001$/);
  assert.equal(await moment(), 32_001);
  await page.mouse.click(x - 3, y);
  assert.equal(await text("#moment"), "At event 8,001: 50.00 MiB live in 1 buffer");
});

pageTest("The chart zooms and pans by drag, wheel and button", spikyLog, async (page, { press, moment, point }) => {
  const shown = async () => {
    const ends = [];
    for (const share of [0.001, 0.999]) {
      await page.mouse.click(...await point(share));
      ends.push(Math.round(await moment() / 1000));
    }
    return ends;
  };
  await page.mouse.move(...await point(0.5));
  await page.mouse.down();
  await page.mouse.move(...await point(0.7), { steps: 3 });
  await page.mouse.up();
  assert.equal(await moment(), 32_001, "A drag picks nothing");
  assert.deepEqual(await shown(), [20, 28]);
  await press("Pan left");
  assert.deepEqual(await shown(), [16, 24]);
  await press("Peak");
  assert.deepEqual(await shown(), [28, 36], "The chart follows a moment that is out of sight");
  await press("Show all");
  assert.deepEqual(await shown(), [0, 40]);
  await page.mouse.move(...await point(0.5));
  await page.keyboard.down("Control");
  await page.mouse.wheel(0, -Math.round(300 * Math.LN2));
  await page.keyboard.up("Control");
  await page.locator("#zoom-all[aria-disabled=false]").waitFor();
  assert.deepEqual(await shown(), [10, 30]);
});

pageTest("A call site is one row that opens into its stacks, and rows regroup", leakingJob, async (page, { rows }) => {
  assert.deepEqual(await rows(), [
    "load model.py:3 64.00 MiB 78.0% 1",
    "forward model.py:12 12.00 MiB 14.6% 2",
    "remember cache.py:9 6.00 MiB 7.3% 3",
  ]);
  await page.getByRole("button", { name: "forward" }).click();
  await page.getByLabel("Exact bytes").check();
  assert.deepEqual(await rows(".stack"), [
    "hidden forward (model.py:12) train (train.py:20) main (train.py:40) 8,388,609 B 9.8% 1",
    "logits forward (model.py:12) evaluate (train.py:30) main (train.py:40) 4,194,304 B 4.9% 1",
  ]);
  await page.getByLabel("Exact bytes").uncheck();
  await page.locator("#search").fill("EVALUATE");
  assert.deepEqual(await rows(), ["forward model.py:12 4.00 MiB 4.9% 1"]);
  await page.locator("#search").fill("");
  const namesBy = async (grouping) => {
    await page.locator("#grouping").selectOption(grouping);
    return await rows(".holder b");
  };
  assert.deepEqual(await namesBy("label"), ["weights", "hidden", "No label", "logits"]);
  assert.deepEqual(await namesBy("stream"), ["Default stream", "Stream 0x7"]);
  assert.deepEqual(await namesBy("size"), ["64.00 MiB each", "8.00 MiB each", "2.00 MiB each", "4.00 MiB each"]);
});

pageTest("Comparing two moments puts what grew first", leakingJob, async (page, { rows, press }) => {
  await page.locator("#slider").fill("8");
  await press("Compare from here");
  await press("End");
  assert.deepEqual((await rows()).slice(0, 2), [
    "remember cache.py:9 +4.00 MiB 2.00 MiB 6.00 MiB +2",
    "load model.py:3 0 64.00 MiB 64.00 MiB 0",
  ]);
  await press("Start");
  assert.equal((await rows())[0], "load model.py:3 +64.00 MiB 0 B 64.00 MiB +1", "The order of choosing is no matter");
  await press("Stop comparing");
  assert.deepEqual(await rows("thead tr"), ["Call site Live Share Buffers"]);
});

pageTest("A row lights its blocks, and a block chooses its row", leakingJob, async (page, { colours, rows, text }) => {
  const lit = async () => PALETTE.map(((counts) => (colour) => colour in counts)(await colours("#map"))).slice(0, 3);
  assert.deepEqual(await lit(), [true, true, true]);
  await page.getByRole("button", { name: "remember" }).click();
  assert.deepEqual(await lit(), [false, false, true]);
  await page.locator("#search").fill("remember");
  await page.locator("#map").click({ position: { x: 9, y: 9 } });
  assert.deepEqual([await lit(), await rows(".chosen b")], [[true, false, false], ["load"]]);
  assert.match(await text("#block"), /^Live: 64.00 MiB \(67,108,864 bytes\) at 0x400000000000.* weights .*event 2$/);
});

pageTest("No row or frame is left out without a word", () => {
  const torch = new FakeTorch();
  const deep = Array.from({ length: 60 }, (_, i) => `f${i} deep.py:${i}`);
  torch.allocate(GiB, { frames: stack(...Array(9).fill("c10::malloc()"), ...deep) });
  for (let i = 1; i <= 300; i++) torch.allocate(i * KiB, { frames: stack(`site${i} many.py:1`) });
  return torch.snapshot();
}, async (page, { rows, press, colours }) => {
  assert.deepEqual(await rows(".more"), ["Show more 276 more rows 37.33 MiB 3.5% 276"]);
  await page.locator("#search").fill("site7 (");
  await page.getByRole("button", { name: "site7" }).click();
  assert.ok(Object.keys(await colours("#map")).some((colour) => PALETTE.includes(colour)), "A tiny block is lit too");
  await page.locator("#search").fill("");
  assert.equal((await rows()).at(-1), "site7 many.py:1 7.00 KiB 0.0% 1");
  for (let i = 0; i < 2; i++) await press("Show more");
  assert.deepEqual([(await rows()).length, await rows(".more")], [301, []]);
  await page.getByRole("button", { name: "f0" }).click();
  assert.match((await rows(".stack"))[0], /^9 native frames f0 .* f59 \(deep.py:59\)/);
  await page.getByText("9 native frames").click();
  assert.match((await rows(".stack"))[0], /frames (c10::malloc ){9}f0/);
  await press("Previous event");
  assert.match((await rows(".stack"))[0], /frames c10::malloc/, "It stays unfolded");
});

for (const colorScheme of ["light", "dark"]) {
  pageTest(`Each colour of the legends is the one that is drawn [${colorScheme}]`, () => {
    const torch = new FakeTorch();
    torch.allocate(20 * MiB, { block: 32 * MiB, segment: 64 * MiB });
    torch.free(torch.allocate(30 * MiB));
    torch.free(torch.allocate(40 * MiB, { pool: [0, 1] })).complete();
    return torch.snapshot();
  }, async (page, { text, colours, press }) => {
    await press("End");
    assert.match(
      await text("#breakdown"),
      /^Rounding 12.00 MiB Freed, still in use on a stream 30.00 MiB Held by graphs 40.00 MiB Free 32.00 MiB/,
    );
    async function check() {
      const swatches = (selector) =>
        page.locator(`${selector} .swatch`).evaluateAll((all) =>
          all.map((swatch) => getComputedStyle(swatch).getPropertyValue("--colour"))
        );
      for (const [legend, canvas] of [["#breakdown", "#map"], ["#readout", "#chart canvas"]]) {
        const drawn = await colours(canvas);
        const wanted = await swatches(legend);
        assert.deepEqual([wanted.length, wanted.filter((colour) => !(drawn[colour] > 200))], [4, []]);
      }
      return (await swatches("#breakdown")).join();
    }
    const before = await check();
    await page.emulateMedia({ colorScheme: colorScheme === "dark" ? "light" : "dark" });
    await page.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));
    assert.notEqual(await check(), before);
  }, { colorScheme });
}

pageTest("The keyboard reaches every control, the moment and the map", leakingJob, async (page, { rows, moment }) => {
  const focused = () => page.evaluate(() => document.activeElement.id || document.activeElement.textContent);
  const reached = [];
  while (reached.at(-1) !== "map" && reached.length < 30) {
    await page.keyboard.press("Tab");
    reached.push(await focused());
  }
  assert.equal(reached.length, await page.locator("button, input, select, canvas#map").count());
  for (const key of ["End", "ArrowLeft", "Enter"]) await page.keyboard.press(key);
  assert.deepEqual(await rows(".chosen b"), ["remember"]);
  await page.keyboard.press("Shift+Tab");
  const row = await focused();
  await page.keyboard.press("Enter");
  assert.deepEqual([await rows(".chosen"), await focused()], [[], row]);
  await page.locator("#slider").press("ArrowLeft");
  assert.equal(await moment(), 11);
});

pageTest("A narrow screen has room for names, and nothing sticks out", leakingJob, async (page, { press }) => {
  await page.getByRole("button", { name: "forward" }).tap();
  await press("Compare from here");
  await page.getByLabel("Exact bytes").check();
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 380);
  assert.ok((await page.locator(".holder td").first().boundingBox()).width > 330);
  const tooNarrow = (cells) => cells.filter((cell) => cell.scrollWidth > cell.clientWidth).length;
  assert.equal(await page.locator(".number").evaluateAll(tooNarrow), 0);
  await page.locator("#map").scrollIntoViewIfNeeded();
  const { x, y } = await page.locator("#map").boundingBox();
  await page.touchscreen.tap(x + 9, y + 9);
  await page.locator(".chosen", { hasText: "load" }).waitFor();
  assert.ok(Math.abs((await page.locator("#map").boundingBox()).y - y) < 2, "The map stays under the finger");
}, PHONE);

pageTest("A finger picks a spike and pans", spikyLog, async (page, { moment, point }) => {
  await page.locator("#chart").scrollIntoViewIfNeeded();
  const [x, y] = await point(0.2);
  await page.touchscreen.tap(x + 10, y);
  assert.equal(await moment(), 8001);
  await page.getByRole("button", { name: "Zoom in" }).tap();
  const left = async () => (await page.locator(".mark.now").boundingBox()).x;
  const before = await left();
  const session = await page.context().newCDPSession(page);
  const [, middle] = await point(0);
  for (const [type, at] of [["touchStart", 200], ["touchMove", 230], ["touchMove", 260], ["touchEnd"]]) {
    await session.send("Input.dispatchTouchEvent", { type, touchPoints: at ? [{ x: at, y: middle }] : [] });
  }
  assert.deepEqual([Math.round(await left() - before), await moment()], [60, 8001]);
}, PHONE);

pageTest("Each failure has a mark and a cause, and one that was survived is not fatal", () => {
  const torch = new FakeTorch();
  const pending = torch.free(torch.allocate(GiB));
  torch.fail(GiB / 2);
  pending.complete();
  torch.allocate(MiB);
  torch.fail(4 * GiB).allocate(4 * GiB);
  return torch.snapshot();
}, async (page, { text, press }) => {
  assert.match(
    await text("#verdict.recovered"),
    /^Recovered from a failed request: too much live data .* 1 request had/,
  );
  assert.equal(await page.locator(".mark.failure.recovered").count(), 2);
  await press("Previous failure");
  assert.match(await text("#failure-here"), /asking for 512.00 MiB.* pending frees: 1.00 GiB/);
});

pageTest(
  "A snapshot with no history has no chart",
  () => ({ segments: leakingJob().segments }),
  async (page, { text, rows }) => {
    assert.equal(await page.locator("#history").isVisible(), false);
    assert.match(await text("main"), /with no history.* Live 82.00 MiB .*_record_memory_history.* When it was taken/);
    assert.equal((await rows()).length, 3);
  },
);

pageTest("An empty snapshot opens", () => new MemoryPool(simulated()).snapshot(), async (_, { text }) => {
  assert.equal(await text("#moment"), "When it was taken: 0 B live in 0 buffers");
});

pageTest("The chart marks the part that the table and the map leave out", () => {
  const torch = new FakeTorch();
  for (let i = 0; i < 50; i++) torch.allocate(MiB);
  return renderReport(torch.analyze(), { title: "long", notes: [], detailedEvents: 40 });
}, async (page, { text, moment, point, chartBox }) => {
  assert.match(await text("#notes"), /cover events 60 to 100/);
  const hatched = await page.locator(".mark.left-out").boundingBox();
  assert.equal(Math.round(101 * hatched.width / (await chartBox()).width), 60);
  await page.mouse.click(...await point(0.1));
  assert.equal(await moment(), 100);
  await page.getByRole("button", { name: "Earliest" }).click();
  assert.deepEqual([await moment(), await text("#moment")], [60, "At event 60: 30.00 MiB live in 30 buffers"]);
});

pageTest("Of very many failures, the page says that it marks only the last", () => {
  const rows = `Action,Pointer,Size\nallocate,0x100,8\n${"allocate failure,0,64\n".repeat(10_001)}`;
  return new TextEncoder().encode(rows);
}, async (_, { text }) => {
  assert.match(await text("#notes"), /Of 10,001 failures, the last 10,000 are marked/);
  assert.match(await text("#verdict"), /10,000 requests had failed before/);
});

pageTest("The backward pass and earlier memory explain themselves", () => {
  const torch = new FakeTorch();
  torch.allocate(64 * MiB);
  torch.events.length = 0;
  const engine = [
    "c10::malloc()",
    "torch::autograd::AccumulateGrad::apply()",
    "torch::autograd::Engine::thread_main()",
  ];
  torch.allocate(8 * MiB, { frames: stack(...engine) });
  torch.allocate(MiB, { frames: stack("forward model.py:12") });
  return torch.snapshot();
}, async (page, { rows }) => {
  const [earlier, backward] = await rows();
  assert.match(earlier, /^Allocated before the recording began To see .*_record_memory_history\(\) before the model/);
  assert.match(backward, /^Backward pass torch::autograd::AccumulateGrad::apply Gradients.* no Python line/);
  await page.locator("#grouping").selectOption("size");
  await page.locator("#search").fill("backward");
  assert.deepEqual(await rows(".holder b"), ["8.00 MiB each"]);
});

pageTest(
  "A trace's page has no streams, and no count of earlier buffers",
  () => sample("mlp.pt.trace.json.gz"),
  async (page, { rows, text }) => {
    assert.deepEqual(await page.locator("#grouping option").allInnerTexts(), ["call site", "size"]);
    assert.match((await rows()).find((row) => row.startsWith("Allocated before")), /32.02 MiB [\d.]+% unknown$/);
    assert.match(await text("#moment"), /, at [\d.]+ ms: 187.97 MiB live$/);
    assert.doesNotMatch(await text("main"), /1 buffer|NaN|Default stream/);
  },
);

pageTest(
  "A log's page marks its estimates, and says how to get call sites",
  () => sample("mlp.csv"),
  async (_, { text }) => {
    assert.match(await text("#figures"), /Peak reserved \(estimate\) .* Reserved over live, at the peak \(estimate\)/);
    assert.match(await text("#readout"), /Reserved \(estimate\)/);
    assert.match(await text("#breakdown"), /Free \(estimate\) .* reserved \(estimate\)$/);
    assert.match(await text("#notes"), /A log has no call sites, since .* history: \{ stacks: true \}/);
  },
);

pageTest(
  "Holes smaller than a page get advice that works, on a real GPU's snapshot",
  () => sample("fragmented.json.gz"),
  async (page, { text, rows }) => {
    assert.match(await text("#verdict"), /^Out of memory: fragmentation .* from a pool of their own/);
    assert.doesNotMatch(await text("#verdict"), /Use backend/);
    assert.match(await text("#figures"), /Reserved over live, at the failure 2.0\d×/);
    assert.match(await text("#notes"), /would not have been enough/);
    assert.match((await rows())[0], /500.00 MiB 100.0% 2,000$/);
    await page.locator("#map").click({ position: { x: 9, y: 9 } });
    assert.match(await text("#block"), /^(Live|Free): 256.00 KiB/);
  },
);

pageTest(
  "A chosen row that holds nothing says so, and the map stays lit",
  leakingJob,
  async (page, { rows, text, colours }) => {
    await page.getByRole("button", { name: "remember" }).click();
    await page.locator("#slider").fill("4");
    assert.deepEqual(await rows(".chosen"), ["remember cache.py:9 0 B 0.0% 0"]);
    assert.equal(await text("#block"), "The chosen row, remember, holds nothing at this moment.");
    assert.ok((await colours("#map"))[PALETTE[0]] > 1000);
  },
);

pageTest("The largest rows differ in colour at every moment", () => {
  const torch = new FakeTorch();
  const early = Array.from(
    { length: 40 },
    (_, i) => torch.allocate((i % 8 ? 1 : 9) * MiB, { frames: stack(`f${i} a.py:1`) }),
  );
  for (const buffer of early) torch.free(buffer).complete();
  torch.allocate(GiB, { frames: stack("late a.py:2") });
  return torch.snapshot();
}, async (page) => {
  for (const moment of ["80", "50", "110"]) {
    await page.locator("#slider").fill(moment);
    const colours = await page.locator(".holder").evaluateAll((rows) =>
      rows.map((row) => row.style.getPropertyValue("--colour"))
    );
    assert.equal(new Set(colours.slice(0, 8)).size, 8, moment);
  }
});

pageTest(
  "A comparison that is chosen backwards shows one moment throughout",
  leakingJob,
  async (page, { press, text }) => {
    await press("Compare from here");
    await page.locator("#slider").fill("4");
    assert.match(await text("#moment"), /^At event 12.*: 82.00 MiB live/);
    assert.match(await text("#table tfoot"), /^Total \+10.00 MiB 72.00 MiB 82.00 MiB/);
    assert.match(await page.locator(".holder").first().getAttribute("style"), /--share: 7.3/);
  },
);

pageTest("A reload comes back to the same moment, row and comparison", leakingJob, async (page, { press, text }) => {
  await page.locator("#slider").fill("6");
  await press("Compare from here");
  await page.locator("#slider").fill("10");
  await page.locator("#grouping").selectOption("label");
  await page.getByRole("button", { name: "hidden" }).click();
  await page.waitForFunction(() => location.hash.includes("group="));
  const before = await text("main");
  await page.reload();
  await page.locator("#status").waitFor({ state: "hidden" });
  assert.equal(await text("main"), before);
});

pageTest("On a narrow screen, what a key opens is in sight", () => {
  const torch = new FakeTorch();
  for (let i = 30; i > 0; i--) torch.allocate(i * MiB, { frames: stack(`site${i} many.py:1`) });
  return torch.snapshot();
}, async (page) => {
  async function assertInSight(selector) {
    const { y, height } = await page.locator(selector).first().boundingBox();
    assert.ok(y > -1 && y + height < 601, `${selector} is at ${y}`);
  }
  await page.locator("#map").press("Home");
  await assertInSight("#block");
  await page.keyboard.press("Enter");
  await assertInSight(".chosen");
  await assertInSight(".stack");
  const row = page.getByRole("button", { name: "site10 " });
  await row.evaluate((button) => button.scrollIntoView({ block: "end" }));
  await row.press("Enter");
  await assertInSight(".stack");
}, { viewport: { width: 380, height: 600 } });

const HOSTILE = `</script><img src=x onerror="document.title='owned'"><!-- \u2028 $& \`x\` "`;

pageTest("Text from a file stays text", () => {
  const torch = new FakeTorch();
  const frames = [{ name: HOSTILE, filename: HOSTILE, line: 1 }];
  torch.allocate(MiB, { label: HOSTILE, frames });
  torch.events.push({ action: HOSTILE }, { action: "oom", size: 1, frames });
  return createReport(torch.snapshot(), { title: HOSTILE });
}, async (page) => {
  await page.locator("#map").click({ position: { x: 9, y: 9 } });
  for (const selector of ["h1", ".holder b", ".holder code", ".stack b", ".stack code", "#block", "#failure-here"]) {
    assert.ok((await page.locator(selector).textContent()).includes(HOSTILE), selector);
  }
  assert.equal(await page.locator("img").count(), 0);
});

Deno.test("The page carries the licence of its chart library", async () => {
  assert.match(await createReport(sample("mlp.csv")), /uPlot[^]{0,99}Copyright[^]*Permission is hereby granted/);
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

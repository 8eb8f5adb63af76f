// Times the report on recordings of a million events: making the page, opening it, and moving the moment. It needs
// Chromium, named in CHROMIUM if it is not /usr/bin/chromium, and no GPU.
/// <reference lib="dom" />
import { pathToFileURL } from "node:url";
import { gunzipSync } from "node:zlib";
import { type Browser, chromium } from "playwright-core";
import { MemoryPool, type Snapshot } from "../mod.ts";
import type { DeviceBuffer } from "../src/storage/api.ts";
import { formatTable } from "../src/util/table.ts";
import { seededRandom } from "../src/util/random.ts";
import { createSimulatedDevice } from "../src/entry/testing.ts";
import { formatSize, MiB } from "../src/util/size.ts";
import { formatTime, median } from "../src/util/timing.ts";
import { createReport } from "../src/tools/trace/report.ts";
import { LOGS } from "./logs.ts";

const EVENTS = 1_000_000;
const MOVES = 40;

/** A real workload's log, over and over. */
function longLog(): Uint8Array {
  const [header, ...rows] = gunzipSync(Deno.readFileSync(LOGS[3])).toString().trim().split("\n");
  return new TextEncoder().encode(
    [header, ...Array.from({ length: EVENTS }, (_, i) => rows[i % rows.length])].join("\n"),
  );
}

/** Buffers from 2,000 stacks at 200 call sites. They are replaced at random once `mostLive` are live. */
function snapshot(mostLive: number, largest: number): Snapshot {
  using device = createSimulatedDevice({ memory: "1TiB" });
  using pool = new MemoryPool(device, { backend: "expandable", history: { maxEvents: 2 * EVENTS } });
  const random = seededRandom(1);
  const live: DeviceBuffer[] = [];
  for (let events = 0; events < EVENTS; events++) {
    const slot = live.length < mostLive ? live.length : random(mostLive);
    if (slot < live.length) events++;
    live[slot]?.free();
    live[slot] = pool.allocate(1 + random(largest));
  }
  const stacks = Array.from({ length: 2000 }, (_, i) => [
    { name: `layer${i % 200}`, filename: "model.ts", line: i % 200 },
    { name: "step", filename: "train.ts", line: i },
  ]);
  const taken = pool.snapshot();
  for (const event of taken.device_traces[0]) if (event.action === "alloc") event.frames = stacks[random(2000)];
  return taken;
}

/** Runs in the page. Each time runs from the input to the end of the frame that shows it. */
async function moveTheMoment(moves: number): Promise<number[]> {
  const slider = document.querySelector<HTMLInputElement>("#slider")!;
  const times = [];
  const nextFrame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
  for (let move = 1; move <= moves; move++) {
    await nextFrame();
    const start = performance.now();
    slider.valueAsNumber = Math.round(Number(slider.max) * (move * 0.618 % 1));
    slider.dispatchEvent(new Event("input"));
    await nextFrame();
    times.push(performance.now() - start);
  }
  return times;
}

async function measure(browser: Browser, name: string, source: Snapshot | Uint8Array): Promise<string[]> {
  const file = Deno.makeTempFileSync({ suffix: ".html" });
  const began = performance.now();
  const html = await createReport(source);
  const made = performance.now() - began;
  Deno.writeTextFileSync(file, html);
  await using page = await browser.newPage({ viewport: { width: 1280, height: 1200 } });
  const opening = performance.now();
  await page.goto(pathToFileURL(file).href);
  await page.waitForFunction(() => document.getElementById("status")!.hidden);
  const opened = performance.now() - opening;
  const moves = await page.evaluate(moveTheMoment, MOVES);
  Deno.removeSync(file);
  return [name, formatSize(html.length), ...[made, opened, median(moves), Math.max(...moves)].map(formatTime)];
}

await using browser = await chromium.launch({ executablePath: Deno.env.get("CHROMIUM") ?? "/usr/bin/chromium" });
console.log(`Chromium ${browser.version()}, ${navigator.hardwareConcurrency} cores`);
console.log(formatTable([
  ["A million events", "Page", "Making it", "Opening it", "A move: median", "Worst"],
  await measure(browser, "llama-decode's log", longLog()),
  await measure(browser, "A snapshot, 5,000 buffers live", snapshot(5000, 4 * MiB)),
  await measure(browser, "A snapshot, 100,000 buffers live", snapshot(100_000, 65_536)),
  await measure(browser, "A snapshot, none ever freed", snapshot(EVENTS, 4096)),
]));

import { formatSize } from "../../size.ts";
import { type Analysis, analyze } from "../analysis.ts";
import { Action, type Recording } from "../recording.ts";
import { Spans } from "../spans.ts";
import { reportData } from "./data.ts";
import { runPage } from "./page.ts";

const STYLE = `
body { --text: #1d2530; --dim: #5d6b7b; --hole: #d9dfe7; --card: #f3f5f8; --page: #fff; max-width: 1100px; margin: 0 auto;
  padding: 20px 28px 40px; font: 14px/1.45 system-ui, sans-serif; color: var(--text); background: var(--page) }
@media (prefers-color-scheme: dark) { body { --text: #e4e9ef; --dim: #9aa7b5; --hole: #364150; --card: #1f2731; --page: #141a21 } }
h1 { font-size: 22px; margin: 0 0 14px; overflow-wrap: anywhere }
h2 { font-size: 15px; margin: 22px 0 8px }
h2 small, #notes p, #moment, th { color: var(--dim); font-weight: 400; font-size: 13px }
h2 small { margin-left: 8px }
#figures, #controls { display: flex; gap: 10px; flex-wrap: wrap; align-items: center }
#figures div { flex: 1; padding: 10px 14px; border-radius: 8px; background: var(--card); color: var(--dim) }
#figures strong { display: block; font-size: 22px; color: var(--text) }
#notes p, #moment { margin: 8px 0 }
#notes .failure { padding: 10px 14px; border-left: 4px solid #c8504f; background: #c8504f1a; color: var(--text); font-size: 14px }
canvas { display: block; width: 100% }
#chart { cursor: ew-resize; touch-action: pan-y }
#slider { flex: 1; accent-color: #3b74b8 }
button { margin-right: 6px; padding: 3px 12px; border: 1px solid var(--hole); border-radius: 6px; background: var(--card);
  color: inherit; font: inherit; cursor: pointer }
table { width: 100%; border-collapse: collapse }
td, th { padding: 4px 12px 4px 0; border-bottom: 1px solid var(--card); text-align: left; vertical-align: baseline; overflow-wrap: anywhere }
.number { width: 76px; text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums }
.share { width: 130px }
.share div { height: 11px; min-width: 3px; border-radius: 2px }
b { margin-right: 10px; font-weight: 600 }
code, pre { font: 12px ui-monospace, monospace; color: var(--dim); white-space: pre-wrap }
summary { cursor: pointer }
#tip { position: fixed; max-width: 400px; padding: 6px 10px; border-radius: 6px; background: var(--text); color: var(--page);
  font-size: 12px; white-space: pre-wrap; overflow-wrap: anywhere; pointer-events: none }`;

function table(id: string, heading: string): string {
  const columns = '<th class="number">Bytes<th class="share"><th class="number">Share<th class="number">Buffers';
  return `<table><thead><tr>${columns}<th>${heading}<tbody id="${id}"></table>`;
}

/** One page that loads nothing. Everything from the recording is in one JSON block, and is only ever shown as text. */
export function renderReport(recording: Recording, title: string, analysis: Analysis = analyze(recording)): string {
  const json = JSON.stringify(reportData(recording, title, analysis)).replaceAll("<", "\\u003c");
  return `<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'">
<title>GPU memory</title>
<style>${STYLE}</style>
<h1 id="title"></h1>
<div id="figures"></div>
<div id="notes"></div>
<h2>Over time<small>live in blue, reserved in grey; drag to choose a moment</small></h2>
<div><canvas id="chart" role="img" aria-label="Live and reserved bytes over time"></canvas></div>
<h2>Segments and holes<small>buffers in the colours of the call sites below, holes in pale grey</small></h2>
<div id="controls"><span id="places"></span><input id="slider" type="range" aria-label="Moment"></div>
<p id="moment"></p>
<div><canvas id="map" role="img" aria-label="Segments and holes"></canvas></div>
<h2>Live at the peak, by call site</h2>
${table("sites", "Allocated at")}
<div id="by-label"><h2>Live at the peak, by label</h2>${table("labels", "Label")}</div>
<div id="tip" hidden></div>
<script id="data" type="application/json">${json}</script>
<script>
(${runPage})(JSON.parse(document.getElementById("data").textContent), {
  window, Spans: ${Spans}, Action: ${JSON.stringify(Action)}, formatSize: ${formatSize}
});
</script>
</html>
`;
}

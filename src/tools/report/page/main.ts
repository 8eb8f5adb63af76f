// The report's page: unpacks the recording, and sets each part to follow what the reader chooses.
import { Chart } from "./chart.ts";
import { byId } from "./dom.ts";
import { followLocation } from "./location.ts";
import { MemoryMap } from "./map.ts";
import { addMomentControls, showMoment } from "./moment.ts";
import { showSummary } from "./summary.ts";
import { HoldersTable } from "./table.ts";
import { unpack } from "./unpack.ts";
import { View } from "./view.ts";

async function open(): Promise<void> {
  const view = new View(await unpack(byId("data").textContent!));
  const hasHistory = view.table.lastMoment > 0;
  document.querySelector("main")!.hidden = false;
  byId("history").hidden = !hasHistory;
  followLocation(view);
  showSummary(view);
  const canvases = [new MemoryMap(view), ...hasHistory ? [new Chart(view)] : []];
  showMoment(view);
  new HoldersTable(view);
  if (hasHistory) addMomentControls(view);

  const redraw = () => canvases.forEach((canvas) => canvas.redraw());
  let width = document.body.clientWidth;
  new ResizeObserver(() => {
    if (width !== document.body.clientWidth) redraw();
    width = document.body.clientWidth;
  }).observe(document.body);
  matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
  byId("status").hidden = true;
}

open().catch((error: Error) => {
  byId("status").textContent = `The recording did not open: ${error.message}`;
  throw error;
});

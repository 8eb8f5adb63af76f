import { NAMES, type Result } from "./result.ts";
import { meanOf, peersIn, RESERVE, WHOLE_RUN } from "./table.ts";

const ROW = 26;
const TOP = 44;
const BAR = 230;

/** Two bar charts side by side: a whole run's time, and reserve over live bytes. */
export function drawChart(results: readonly Result[], deviceName: string): string {
  const peers = peersIn(results);
  const height = TOP + ROW * peers.length + 50;
  const text = (x: number, y: number, words: string, more = "") => `<text x="${x}" y="${y}" ${more}>${words}</text>`;
  const panels = [
    {
      x: 160,
      metric: WHOLE_RUN,
      title: "Time in the allocator, whole run",
      label: (v: number) => `${v.toFixed(0)} ms`,
    },
    {
      x: 490,
      metric: RESERVE,
      title: "Peak reserve over peak live",
      label: (v: number) => `${v.toFixed(2)}×`,
    },
  ].flatMap(({ x, metric, title, label }) => {
    const values = peers.map((peer) => meanOf(metric, results, peer));
    const most = Math.max(...values.map((v) => v ?? 0));
    return [
      text(x, 28, title, 'font-weight="600"'),
      ...values.map((value, i) => {
        const y = TOP + ROW * i;
        const fill = NAMES[peers[i]].startsWith("gpupool") ? "#0b7a5e" : "#a9b1ba";
        if (value === undefined) return text(x, y + 14, "48 GiB, before the clock starts", 'fill="#59636e"');
        const width = Math.max(2, Math.round(BAR * value / most));
        return `<rect x="${x}" y="${y}" width="${width}" height="18" rx="2" fill="${fill}"/>` +
          text(x + width + 6, y + 14, label(value));
      }),
    ];
  });
  const logs = new Set(results.map((r) => r.trace)).size;
  const small = 'font-size="11" fill="#59636e"';
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 790 ${height}" font-family="system-ui, sans-serif" font-size="13" fill="#1f2328">`,
    `<rect width="790" height="${height}" rx="6" fill="#fff"/>`,
    ...peers.map((peer, i) => text(148, TOP + ROW * i + 14, NAMES[peer], 'text-anchor="end"')),
    ...panels,
    text(160, height - 30, `Lower is better. Geometric means over ${logs} logs, on one ${deviceName}.`, small),
    text(
      160,
      height - 14,
      "The native allocators take a lock on every call; gpupool, on one thread, needs none.",
      small,
    ),
    "</svg>\n",
  ].join("\n");
}

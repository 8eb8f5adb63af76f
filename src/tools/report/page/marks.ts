// What lies over the chart: the peak, the failures, the chosen moments, and the part that the map leaves out.
import { wasSurvived } from "../../analysis/allocation_table.ts";
import { element } from "./dom.ts";
import { clamp, type View } from "./view.ts";

/** Failures that are closer than this share of the chart get one mark. */
const CLOSEST = 1 / 400;

/** For a chart that shows the axis between `from` and `to`. */
export function marksOf({ data, table, choices }: View, from: number, to: number): HTMLElement[] {
  const marks: HTMLElement[] = [];
  const shareAt = (position: number) => (position - from) / (to - from);

  function mark(className: string, share: number, label?: string): HTMLElement {
    const made = element("div", { className: `mark ${className}` }, label && element("span", {}, label));
    made.classList.toggle("late", share > 0.5);
    made.style.left = `${100 * share}%`;
    if (share >= 0 && share <= 1) marks.push(made);
    return made;
  }

  const [first, last] = data.detailed;
  for (const part of [[0, first], [last + 1, table.lastMoment + 1]]) {
    const [left, right] = part.map((position) => clamp(shareAt(position), 0, 1));
    if (right > left) mark("left-out", left, "Not in the table or map").style.width = `${100 * (right - left)}%`;
  }
  mark("peak", shareAt(data.peakMoment + 0.5), "Peak");
  let marked = Infinity;
  for (const failure of table.failures.toReversed()) {
    const share = shareAt(failure.moment + 0.5);
    const recovered = wasSurvived(failure);
    if (share < 0 || share > 1 || marked - share < CLOSEST) continue;
    const label = recovered ? "Failed, recovered" : "Out of memory";
    mark(recovered ? "failure recovered" : "failure", share, marked === Infinity ? label : undefined);
    marked = share;
  }
  if (choices.baseline !== undefined) mark("baseline", shareAt(choices.baseline + 0.5));
  mark("now", shareAt(choices.moment + 0.5));
  return marks;
}

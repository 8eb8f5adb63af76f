import type { Fill } from "../../analysis/layout.ts";
import { element } from "./dom.ts";

/** For rows, in turn. Each stands out in both themes, and none is like the hatching of held memory. */
export const PALETTE = ["#3b7dc8", "#e0702e", "#2f9e77", "#cf4f63", "#27a5bd", "#94992a", "#d071b4", "#a2714b"];

export const FILL_NAMES: Record<Fill, string> = {
  live: "Live",
  rounding: "Rounding",
  pending: "Freed, still in use on a stream",
  graphs: "Held by graphs",
  hole: "Free",
};

export function isHatched(fill: Fill): boolean {
  return fill === "pending" || fill === "graphs";
}

/** A colour of the present theme, for a canvas. */
export function themed(name: Fill | "page" | "text" | "dim" | "line"): string {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
}

/** Stripes, like those of a hatched swatch. */
export function hatching(pen: CanvasRenderingContext2D, fill: Fill): CanvasPattern {
  const size = 8;
  const tile = element("canvas", { width: size, height: size });
  const tilePen = tile.getContext("2d")!;
  tilePen.fillStyle = themed("hole");
  tilePen.fillRect(0, 0, size, size);
  tilePen.fillStyle = themed(fill);
  for (let y = 0; y < size; y++) for (let x = 0; x < size / 2; x++) tilePen.fillRect((x + size - y) % size, y, 1, 1);
  return pen.createPattern(tile, "repeat")!;
}

export function swatch(colour: string, hatched = false): HTMLElement {
  const box = element("span", { className: hatched ? "swatch hatched" : "swatch" });
  box.style.setProperty("--colour", colour);
  return box;
}

/** An entry of a legend, with its value. */
export function legendEntry(fill: Fill, name: string, value: string): HTMLElement {
  return element("span", {}, swatch(`var(--${fill})`, isHatched(fill)), `${name} `, element("b", {}, value));
}

import { callSite, formatFrame, isNative } from "../../analysis/call_site.ts";
import type { Frame, Site } from "../../analysis/recording.ts";
import { counted } from "../../../util/table.ts";
import { type Child, element } from "./dom.ts";

/** A run of native frames is folded from this length on. PyTorch's are dozens long. */
const FOLDED_FROM = 5;

/** A label and every frame of a stack, innermost first. `unfolded` remembers the runs that the reader has opened. */
export function showStack({ label, frames }: Site, unfolded: Set<string>): Child[] {
  const site = callSite(frames);
  const runs: Frame[][] = [];
  const foldable = (frame: Frame) => isNative(frame) && frame !== site;
  frames.forEach((frame, i) => {
    if (i > 0 && foldable(frame) && foldable(frames[i - 1])) runs.at(-1)!.push(frame);
    else runs.push([frame]);
  });
  const lines = runs.flatMap((run): HTMLElement[] => {
    const codes = run.map((frame) => element("code", { className: frame === site ? "site" : "" }, formatFrame(frame)));
    if (run.length < FOLDED_FROM) return codes;
    const key = run.map(formatFrame).join();
    const open = unfolded.has(key);
    const ontoggle = ({ newState }: ToggleEvent) =>
      void (newState === "open" ? unfolded.add(key) : unfolded.delete(key));
    return [
      element("details", { open, ontoggle }, element("summary", {}, counted(run.length, "native frame")), ...codes),
    ];
  });
  return [label !== "" && element("b", {}, label), ...lines, label === "" && lines.length === 0 && "No stack or label"];
}

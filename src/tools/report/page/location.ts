// Keeps the reader's choices in the page's address, so that a reload or a link comes back to them.
import { type Grouping, groupingsOf } from "../../analysis/holders.ts";
import type { Choices, View } from "./view.ts";

/** Browsers refuse to change an address more than a few times a second. */
const LEAST_INTERVAL_MS = 350;

function read(view: View): void {
  const fields = new URLSearchParams(location.hash.slice(1));
  const [first, last] = view.data.detailed;
  function whole(name: string, least: number, most: number): number | undefined {
    const value = Number(fields.get(name) || NaN);
    return Number.isInteger(value) && value >= least && value <= most ? value : undefined;
  }
  const grouping = fields.get("grouping") as Grouping;
  view.choose({
    moment: whole("moment", first, last),
    baseline: whole("baseline", first, last),
    grouping: groupingsOf(view.table).includes(grouping) ? grouping : view.choices.grouping,
    search: fields.get("search") ?? "",
    exact: fields.get("exact") === "true",
  });
  view.choose({ group: whole("group", 0, view.groups.all.length - 1) });
}

function write(choices: Choices): void {
  const given = Object.entries(choices).filter(([, value]) => value !== undefined && value !== "" && value !== false);
  history.replaceState(null, "", `#${new URLSearchParams(given.map(([name, value]) => [name, String(value)]))}`);
}

export function followLocation(view: View): void {
  read(view);
  let written = view.choices;
  let resting = false;
  function update(): void {
    if (resting || view.choices === written) return;
    resting = true;
    setTimeout(() => {
      resting = false;
      update();
    }, LEAST_INTERVAL_MS);
    write(written = view.choices);
  }
  // A page in a sandboxed frame has no address of its own to change.
  if (location.protocol !== "about:") view.follow(() => queueMicrotask(update));
  addEventListener("hashchange", () => read(view));
}

// Who holds the memory at the chosen moment, or who has gained since another.
import { addUp, type Grouping, groupingsOf, type Holding, NOTHING } from "../../analysis/holders.ts";
import { counted, formatCount } from "../../../util/table.ts";
import { swatch } from "./colours.ts";
import { byId, type Child, element, fill, prose } from "./dom.ts";
import { nameMoment } from "./moment.ts";
import { showStack } from "./stack.ts";
import type { View } from "./view.ts";

/** How many are shown at first, and how many times as many after each "Show more". */
const SHOWN = { rows: 25, stacks: 3, growth: 4 };

/** A group, or one label and stack in it. Without a comparison, `then` is nothing. */
interface Line {
  readonly key: number;
  readonly now: Holding;
  readonly then: Holding;
}

function growth({ now, then }: Line): number {
  return now.liveBytes - then.liveBytes;
}

function merge(lines: readonly Line[]): Line {
  const sum = (a: Holding, b: Holding): Holding => ({
    liveBytes: a.liveBytes + b.liveBytes,
    buffers: a.buffers + b.buffers,
    heldBytes: a.heldBytes + b.heldBytes,
  });
  const total = (when: "now" | "then") => lines.map((line) => line[when]).reduce(sum, NOTHING);
  return { key: -1, now: total("now"), then: total("then") };
}

/** For the keyboard: scrolls to the chosen row, and to as much of its first stack as fits. */
export function revealChosenRow(): void {
  const row = document.querySelector(".holder.chosen");
  for (const part of [row?.nextElementSibling, row]) part?.scrollIntoView({ block: "nearest" });
}

export class HoldersTable {
  readonly #view: View;
  readonly #shown = { rows: SHOWN.rows, stacks: SHOWN.stacks };
  readonly #unfolded = new Set<string>();
  readonly #hintsShown = new Set<string>();
  #lastGroup: number | undefined;

  constructor(view: View) {
    const grouping = byId<HTMLSelectElement>("grouping");
    const search = byId<HTMLInputElement>("search");
    const exact = byId<HTMLInputElement>("exact");
    this.#view = view;
    fill(grouping, ...groupingsOf(view.table).map((name) => element("option", {}, name)));
    grouping.onchange = () => view.choose({ grouping: grouping.value as Grouping, group: undefined });
    search.oninput = () => view.choose({ search: search.value });
    exact.onchange = () => view.choose({ exact: exact.checked });
    view.follow(() => {
      ({ grouping: grouping.value, search: search.value, exact: exact.checked } = view.choices);
      this.#draw();
    });
  }

  /** Largest first, or in a comparison those that grew most. */
  #lines(now: Int32Array, then: Int32Array, keys: Int32Array): Line[] {
    const { table, baseline } = this.#view;
    const [later, earlier] = [now, then].map((rows) => addUp(table, rows, keys));
    const weight = baseline ? growth : ({ now }: Line) => now.liveBytes + now.heldBytes;
    return [...new Set([...later.keys(), ...earlier.keys()])]
      .map((key) => ({ key, now: later.get(key) ?? NOTHING, then: earlier.get(key) ?? NOTHING }))
      .sort((a, b) => weight(b) - weight(a) || b.now.liveBytes - a.now.liveBytes);
  }

  #draw(): void {
    const view = this.#view;
    const { layout, baseline, groups, table, choices: { group, grouping, search } } = view;
    if (group !== this.#lastGroup) this.#shown.stacks = SHOWN.stacks;
    this.#lastGroup = group;
    this.#hintsShown.clear();
    const now = view.found(layout);
    const then = baseline ? view.found(baseline) : new Int32Array();
    const lines = this.#lines(now, then, groups.of);
    // The chosen row stays, so that it can be seen to hold nothing, and be closed.
    const chosenIsEmpty = group !== undefined && search.trim() === "" && lines.every(({ key }) => key !== group);
    if (chosenIsEmpty) lines.push({ key: group, now: NOTHING, then: NOTHING });
    const rows: Child[] = [];
    const rest: Line[] = [];
    lines.forEach((line, rank) => {
      if (rank >= this.#shown.rows && line.key !== group) return rest.push(line);
      rows.push(this.#holder(line));
      if (line.key !== group) return;
      const [itsNow, itsThen] = [now, then].map((blocks) => blocks.filter((row) => groups.of[row] === group));
      rows.push(...this.#stacks(this.#lines(itsNow, itsThen, table.blocks.site)));
    });

    const headings = baseline ? ["Change", "Earlier", "Later", "Buffers"] : ["Live", "Share", "Buffers"];
    const name = element("th", {}, grouping[0].toUpperCase() + grouping.slice(1));
    const columns = headings.map((heading) => element("th", { className: "number" }, heading));
    const nothing = search.trim() === "" ? "Nothing is live" : "Nothing at this moment has that text";
    const focused = document.activeElement?.id;
    fill(
      byId("table"),
      element("thead", {}, element("tr", {}, name, ...columns)),
      element("tbody", {}, ...rows, this.#more("rows", rest)),
      element("tfoot", {}, this.#row("dim", merge(lines), lines.length === 0 ? nothing : "Total")),
    );
    // Redrawing replaced the button that had the keyboard's focus.
    if (focused) {
      (byId(focused) ?? [...byId("table").querySelectorAll("button")].at(-1))?.focus({ preventScroll: true });
    }
    this.#showComparison();
  }

  #showComparison(): void {
    const { table, choices: { baseline, moment } } = this.#view;
    const line = byId("comparing");
    line.hidden = baseline === undefined;
    if (baseline === undefined) return;
    const [from, to] = [Math.min(baseline, moment), Math.max(baseline, moment)].map((at) => nameMoment(table, at));
    line.textContent = baseline === moment
      ? "Now choose another moment."
      : `From ${from} to ${to}. What grew most comes first. The heading and the map show the later moment.`;
  }

  #holder(line: Line): HTMLElement {
    const view = this.#view;
    const { key } = line;
    const { name, detail, hint } = view.groups.all[key];
    const chosen = key === view.choices.group;
    const colour = view.colours[key];
    const button = element(
      "button",
      { id: `holder-${key}`, ariaExpanded: String(chosen) },
      swatch(colour),
      element("b", {}, name),
      detail !== "" && " ",
      detail !== "" && element("code", {}, detail),
    );
    // Several rows may be of the backward pass, and the first is enough to explain it.
    const explained = hint !== undefined && !this.#hintsShown.has(hint) && this.#hintsShown.add(hint);
    const note = explained && element("p", { className: "hint dim" }, ...prose(hint));
    const row = this.#row(chosen ? "holder chosen" : "holder", line, button, note);
    row.style.setProperty("--colour", colour);
    row.style.setProperty("--share", `${this.#percentOfLive(line)}%`);
    row.onclick = ({ detail: clicks }) => {
      view.choose({ group: chosen ? undefined : key });
      if (clicks === 0) revealChosenRow();
    };
    return row;
  }

  #stacks(lines: readonly Line[]): Child[] {
    const { sites } = this.#view.table;
    const count = this.#shown.stacks;
    const rows = lines.slice(0, count).map((line) =>
      this.#row("stack", line, ...showStack(sites[line.key], this.#unfolded))
    );
    return [...rows, this.#more("stacks", lines.slice(count))];
  }

  /** Stands for the lines that are not shown, so that the figures still add up. */
  #more(kind: "rows" | "stacks", rest: readonly Line[]): Child {
    if (rest.length === 0) return undefined;
    const onclick = () => {
      this.#shown[kind] *= SHOWN.growth;
      this.#draw();
    };
    const button = element("button", { id: `more-${kind}`, onclick }, "Show more");
    const [className, noun] = kind === "rows" ? ["more", "more row"] : ["more stack", "more stack"];
    return this.#row(className, merge(rest), button, ` ${counted(rest.length, noun)}`);
  }

  #row(className: string, line: Line, ...name: Child[]): HTMLElement {
    const { now: { heldBytes } } = line;
    const held = heldBytes > 0 &&
      element("span", { className: "held" }, ` ${this.#view.size(heldBytes)} freed, but held`);
    return element("tr", { className }, element("td", {}, ...name, held), ...this.#figures(line));
  }

  #percentOfLive({ now }: Line): number {
    return 100 * now.liveBytes / (this.#view.layout.bytes.live || 1);
  }

  #figures(line: Line): HTMLElement[] {
    const view = this.#view;
    const { now, then } = line;
    const cell = (text: string, more = "") => element("td", { className: `number ${more}` }, text);
    const size = (bytes: number) => Object.assign(cell(view.size(bytes)), { title: `${formatCount(bytes)} bytes` });
    if (view.baseline === undefined) {
      return [
        size(now.liveBytes),
        cell(`${this.#percentOfLive(line).toFixed(1)}%`),
        cell(Number.isNaN(now.buffers) ? "unknown" : formatCount(now.buffers)),
      ];
    }
    const change = (by: number, format: (amount: number) => string) =>
      Number.isNaN(by)
        ? cell("unknown")
        : by === 0
        ? cell("0")
        : cell(`${by > 0 ? "+" : "−"}${format(Math.abs(by))}`, by > 0 ? "grew" : "shrank");
    return [
      change(growth(line), (bytes) => view.size(bytes)),
      size(then.liveBytes),
      size(now.liveBytes),
      change(now.buffers - then.buffers, formatCount),
    ];
  }
}

// What the reader has chosen, and what follows from that. Each part of the page draws itself from here.
import { addUp, type Grouping, groupingsOf, Groups, searchableText } from "../../analysis/holders.ts";
import { Layout } from "../../analysis/layout.ts";
import type { AllocationTable } from "../../analysis/allocation_table.ts";
import { formatCount } from "../../../util/table.ts";
import { formatSize } from "../../../util/size.ts";
import type { PageData } from "../data.ts";
import { PALETTE } from "./colours.ts";

export interface Choices {
  readonly moment: number;
  /** The moment that it is compared with. */
  readonly baseline: number | undefined;
  readonly grouping: Grouping;
  /** The row that is open in the table and lit in the map. */
  readonly group: number | undefined;
  readonly search: string;
  readonly exact: boolean;
}

export function clamp(value: number, least: number, most: number): number {
  return Math.max(least, Math.min(most, value));
}

/** Keeps the result for the last argument. */
function remembering<A, B>(compute: (argument: A) => B): (argument: A) => B {
  let last: { argument: A; result: B } | undefined;
  return (argument) => {
    if (last === undefined || last.argument !== argument) last = { argument, result: compute(argument) };
    return last.result;
  };
}

export class View {
  readonly data: PageData;
  readonly table: AllocationTable;
  #choices: Choices;
  readonly #listeners: (() => void)[] = [];
  readonly #layoutAt = remembering((moment: number) => new Layout(this.table, moment));
  readonly #baselineAt = remembering((moment: number) => new Layout(this.table, moment));
  readonly #groupsBy = remembering((grouping: Grouping) => new Groups(this.table, grouping));
  readonly #coloursOf = remembering(({ all }: Groups) => all.map((_, group) => PALETTE[group % PALETTE.length]));
  #colouredFor: { groups: Groups; layout: Layout } | undefined;
  readonly #sitesWith = remembering((text: string) => {
    return this.table.sites.map((site) => searchableText(site).includes(text));
  });

  constructor(data: PageData) {
    this.data = data;
    this.table = data.table;
    const moment = data.openingMoment;
    const [grouping] = groupingsOf(data.table);
    this.#choices = { moment, grouping, baseline: undefined, group: undefined, search: "", exact: false };
  }

  get choices(): Choices {
    return this.#choices;
  }

  choose(change: Partial<Choices>): void {
    const moment = clamp(change.moment ?? this.#choices.moment, ...this.data.detailed);
    this.#choices = { ...this.#choices, ...change, moment };
    for (const listener of this.#listeners) listener();
  }

  /** Calls `draw` now, and after each change. */
  follow(draw: () => void): void {
    this.#listeners.push(draw);
    draw();
  }

  /** What the heading, the table and the map show. A comparison runs forwards in time, whichever was chosen first. */
  get layout(): Layout {
    const { moment, baseline = moment } = this.#choices;
    return this.#layoutAt(Math.max(moment, baseline));
  }

  /** The earlier moment of a comparison. */
  get baseline(): Layout | undefined {
    const { moment, baseline } = this.#choices;
    return baseline === undefined ? undefined : this.#baselineAt(Math.min(moment, baseline));
  }

  get groups(): Groups {
    return this.#groupsBy(this.#choices.grouping);
  }

  /** By group. The largest differ at every moment, and each keeps its colour until a larger one has that too. */
  get colours(): readonly string[] {
    const { groups, layout } = this;
    const colours = this.#coloursOf(groups);
    if (this.#colouredFor?.groups === groups && this.#colouredFor.layout === layout) return colours;
    const largest = [...addUp(this.table, layout.blocks, groups.of)].sort(([, a], [, b]) => b.liveBytes - a.liveBytes)
      .slice(0, PALETTE.length).map(([group]) => group);
    const unused = new Set(PALETTE);
    const regrouped = this.#colouredFor?.groups !== groups;
    for (const group of largest.filter((group) => regrouped || !unused.delete(colours[group]))) {
      [colours[group]] = unused;
      unused.delete(colours[group]);
    }
    this.#colouredFor = { groups, layout };
    return colours;
  }

  /** The blocks whose row, label or stack has the text that is searched for. */
  found({ blocks }: Layout): Int32Array {
    const text = this.#choices.search.trim().toLowerCase();
    const { all, of } = this.groups;
    const { site } = this.table.blocks;
    if (text === "") return blocks;
    const groupHas = all.map(({ name, detail }) => `${name} ${detail}`.toLowerCase().includes(text));
    const siteHas = this.#sitesWith(text);
    return blocks.filter((row) => groupHas[of[row]] || siteHas[site[row]]);
  }

  size(bytes: number): string {
    return this.#choices.exact ? `${formatCount(bytes)} B` : formatSize(bytes);
  }
}

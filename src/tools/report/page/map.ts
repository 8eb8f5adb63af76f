// The reserve at the chosen moment. Segments flow like words in a paragraph, in address order and all at one scale.
import { type Fill, FILLS } from "../../analysis/layout.ts";
import { Use } from "../../analysis/allocation_table.ts";
import { formatCount } from "../../../util/table.ts";
import { partitionPoint } from "../../../util/search.ts";
import { FILL_NAMES, hatching, isHatched, themed } from "./colours.ts";
import { byId } from "./dom.ts";
import { nameMoment } from "./moment.ts";
import { revealChosenRow } from "./table.ts";
import { clamp, type View } from "./view.ts";

const LINES = 14;
const LINE_HEIGHT = 24;
const BLOCK_HEIGHT = 20;
/** In pixels. The gaps between segments shrink so that they never take more than two lines. */
const GAP = 4;
/** A block of the chosen row is at least this wide, however small. */
const LEAST_LIT = 2;
const DIMMED = 0.22;

/** What is drawn from `start` to `end`, which count pixels along all the lines. */
interface Piece {
  readonly start: number;
  readonly end: number;
  readonly fill: Fill;
  readonly address: number;
  readonly bytes: number;
  readonly block: number;
  readonly segment: number;
}

export class MemoryMap {
  readonly #view: View;
  readonly #canvas = byId<HTMLCanvasElement>("map");
  /** The canvas's width, cached because reading it forces the browser to lay the page out. */
  #width: number;
  /** In order. Of the pieces that share a pixel, only the one that reaches its end is here. */
  #pieces: Piece[] = [];
  /** The chosen row's blocks, one for each pixel at most. */
  #lit: Piece[] = [];
  /** Where the keyboard or the last tap is, in pixels. */
  #cursor: number | undefined;

  constructor(view: View) {
    const canvas = this.#canvas;
    this.#view = view;
    this.#width = canvas.clientWidth;
    canvas.onpointermove = (event) => this.#describe(this.#pieceAt(this.#positionOf(event)));
    canvas.onpointerleave = () => this.#describe(this.#pieceAt(this.#cursor));
    canvas.onclick = (event) => {
      this.#cursor = this.#positionOf(event);
      this.#choose();
    };
    canvas.onkeydown = (event) => {
      if (this.#press(event.key)) event.preventDefault();
    };
    let lastMoment: number;
    view.follow(() => {
      if (view.layout.moment !== lastMoment) this.#cursor = undefined;
      lastMoment = view.layout.moment;
      this.#arrange();
      this.#paint();
    });
  }

  redraw(): void {
    this.#width = this.#canvas.clientWidth;
    this.#arrange();
    this.#paint();
  }

  #arrange(): void {
    const { layout, table, groups, data, choices: { group } } = this.#view;
    const pieces: Piece[] = [];
    const lit: Piece[] = [];
    const mapped = layout.segments.reduce((bytes, row) => bytes + table.segments.bytes[row], 0);
    const scale = (LINES - 2) * this.#width / Math.max(1, data.peakReservedBytes, mapped);
    const gap = Math.min(GAP, 2 * this.#width / layout.segments.length);
    const last = { end: 0, segment: layout.segments[0] };
    layout.visit((fill, address, bytes, block, segment) => {
      const start = segment === last.segment ? last.end : last.end + gap;
      const end = start + bytes * scale;
      last.end = end;
      last.segment = segment;
      const seen = Math.floor(end) > Math.floor(start);
      const chosen = block >= 0 && groups.of[block] === group;
      const lights = chosen && (seen || lit.length === 0 || end >= lit[lit.length - 1].end + 1);
      if (!seen && !lights) return;
      const piece = { start, end, fill, address, bytes, block, segment };
      if (seen) pieces.push(piece);
      if (lights) lit.push(piece);
    });
    this.#pieces = pieces;
    this.#lit = lit;
  }

  /** Calls back with each line's part of a stretch of pixels. */
  #eachLine(start: number, end: number, visit: (x: number, y: number, width: number) => void): void {
    for (let line = Math.floor(start / this.#width); line * this.#width < end; line++) {
      const left = Math.max(0, start - line * this.#width);
      visit(left, line * LINE_HEIGHT + 2, Math.min(this.#width, end - line * this.#width) - left);
    }
  }

  #paint(): void {
    const canvas = this.#canvas;
    const { groups, colours } = this.#view;
    const height = LINES * LINE_HEIGHT;
    canvas.style.height = `${height}px`;
    canvas.width = this.#width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    const pen = canvas.getContext("2d")!;
    pen.scale(devicePixelRatio, devicePixelRatio);
    const paints = Object.fromEntries(
      FILLS.map((fill) => [fill, isHatched(fill) ? hatching(pen, fill) : themed(fill)]),
    );
    const paint = ({ start, end, fill, block }: Piece, least: number): void => {
      const left = Math.floor(start);
      const width = Math.max(least, Math.floor(end) - left);
      pen.fillStyle = fill === "live" ? colours[groups.of[block]] : paints[fill];
      // A hairline parts neighbours of one colour.
      const right = left + (width > 4 && block >= 0 ? width - 1 : width);
      this.#eachLine(left, right, (x, y, part) => pen.fillRect(x, y, part, BLOCK_HEIGHT));
    };
    pen.globalAlpha = this.#lit.length === 0 ? 1 : DIMMED;
    for (const piece of this.#pieces) paint(piece, 1);
    pen.globalAlpha = 1;
    for (const piece of this.#lit) paint(piece, LEAST_LIT);

    const marked = this.#pieceAt(this.#cursor);
    this.#describe(marked);
    if (marked === undefined) return;
    pen.strokeStyle = themed("text");
    pen.lineWidth = 2;
    this.#eachLine(marked.start, marked.end, (x, y, part) => pen.strokeRect(x, y, part, BLOCK_HEIGHT));
  }

  #positionOf({ offsetX, offsetY }: MouseEvent): number {
    return Math.floor(offsetY / LINE_HEIGHT) * this.#width + offsetX;
  }

  #indexAt(position: number): number {
    return partitionPoint(this.#pieces, ({ end }) => Math.floor(end) <= position);
  }

  #pieceAt(position: number | undefined): Piece | undefined {
    if (position === undefined) return undefined;
    const piece = this.#pieces[this.#indexAt(position)];
    return piece !== undefined && Math.floor(piece.start) <= position ? piece : undefined;
  }

  /** Chooses the row of the block under the cursor. The search is cleared, since it could hide that row. */
  #choose(): void {
    const view = this.#view;
    const block = this.#pieceAt(this.#cursor)?.block ?? -1;
    const top = () => this.#canvas.getBoundingClientRect().top;
    const before = top();
    view.choose(block < 0 ? { group: undefined } : { group: view.groups.of[block], search: "" });
    // A map below the table would shift as a row opens, so the page scrolls to keep it under the finger.
    if (this.#besideTable) revealChosenRow();
    else scrollBy(0, top() - before);
  }

  get #besideTable(): boolean {
    return getComputedStyle(byId("places-in-memory")).position === "sticky";
  }

  /** Returns whether the key means anything here. */
  #press(key: string): boolean {
    const pieces = this.#pieces;
    const cursor = this.#cursor;
    const index = cursor === undefined ? -1 : this.#indexAt(cursor);
    const moves: Record<string, number> = {
      ArrowLeft: index - 1,
      ArrowRight: index + 1,
      ArrowUp: Math.min(index - 1, this.#indexAt((cursor ?? 0) - this.#width)),
      ArrowDown: cursor === undefined ? 0 : Math.max(index + 1, this.#indexAt(cursor + this.#width)),
      Home: 0,
      End: pieces.length - 1,
    };
    if (key === "Enter" || key === " ") {
      this.#choose();
      // On a narrow screen the row is far above the map, so the focus goes along.
      if (!this.#besideTable) {
        document.querySelector<HTMLElement>(".holder.chosen button")?.focus({ preventScroll: true });
      }
      revealChosenRow();
    } else if (key === "Escape") this.#view.choose({ group: undefined });
    else if (key in moves && pieces.length > 0) {
      this.#cursor = Math.floor(pieces[clamp(moves[key], 0, pieces.length - 1)].start);
      this.#paint();
      byId("block").scrollIntoView({ block: "nearest" });
    } else return false;
    return true;
  }

  #describe(piece: Piece | undefined): void {
    const view = this.#view;
    const { blocks, segments, sites } = view.table;
    const line = byId("block");
    const run = view.table.reserve === "segments" ? "a segment" : "a range of addresses";
    line.classList.toggle("dim", piece === undefined);
    const { group } = view.choices;
    if (piece === undefined && group !== undefined && this.#lit.length === 0) {
      const held = view.layout.blocks.some((row) => view.groups.of[row] === group);
      const why = held ? "is at addresses that the file does not give" : "holds nothing at this moment";
      line.textContent = `The chosen row, ${view.groups.all[group].name}, ${why}.`;
      return;
    }
    if (piece === undefined) {
      line.textContent = `Each run is ${run}, and live buffers have the colours of their rows. Choose a block to ` +
        "find its row, or a row to light its blocks.";
      return;
    }
    const { fill, address, bytes, block, segment } = piece;
    const lines = [
      `${FILL_NAMES[fill]}: ${view.size(bytes)} (${formatCount(bytes)} bytes) at 0x${address.toString(16)}, ` +
      `in ${run} of ${view.size(segments.bytes[segment])}`,
    ];
    if (block >= 0) {
      const { name, detail } = view.groups.all[view.groups.of[block]];
      const { label } = sites[blocks.site[block]];
      const since = blocks.since[block];
      const began = blocks.use[block] === Use.live ? "Allocated" : "Freed";
      lines.push([...new Set([name, detail, label])].filter(Boolean).join(" · "));
      if (since > 0) lines.push(`${began} at ${nameMoment(view.table, since)}`);
    }
    line.textContent = lines.join("\n");
  }
}

// Gives equal frames one object, and equal labels and stacks one number.
import type { Frame, Site } from "../analysis/recording.ts";
import { counted } from "../../util/table.ts";

const MOST_TEXT = 300;
/** Python stops at 1,000 calls, so only a damaged file or a raised limit goes past this. */
const MOST_FRAMES = 2000;

function shorten(text: string): string {
  return text.length > MOST_TEXT ? `${text.slice(0, MOST_TEXT)}…` : text;
}

export class Sites {
  readonly all: Site[] = [{ label: "", frames: [] }];
  readonly #frames: Frame[] = [];
  readonly #frameIds = new Map<string, number>();
  readonly #siteIds = new Map<string, number>([[":", 0]]);

  /** Returns a frame's id, for use in a stack. Native code has no file. */
  frame(name: string, file = "", line = 0): number {
    const frame = { name: shorten(name), file: shorten(file), line };
    const key = `${line}:${frame.file.length}:${frame.file}${frame.name}`;
    let id = this.#frameIds.get(key);
    if (id === undefined) this.#frameIds.set(key, id = this.#frames.push(frame) - 1);
    return id;
  }

  /** Makes a stack, innermost first, of items that `frameOf` turns into frames. One that is cut short says so. */
  stack<T>(items: readonly T[], frameOf: (item: T) => number): number[] {
    const frames = items.slice(0, MOST_FRAMES).map(frameOf);
    const more = items.length - frames.length;
    return more === 0 ? frames : [...frames, this.frame(`… and ${counted(more, "more frame")}`)];
  }

  /** Returns the site's index in `all`. */
  site(label: string, stack: readonly number[]): number {
    const short = shorten(label);
    const key = `${stack.join()}:${short}`;
    let id = this.#siteIds.get(key);
    if (id !== undefined) return id;
    id = this.all.push({ label: short, frames: stack.map((frame) => this.#frames[frame]) }) - 1;
    this.#siteIds.set(key, id);
    return id;
  }
}

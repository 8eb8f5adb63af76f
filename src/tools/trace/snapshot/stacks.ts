// Reads the stack and the label of a snapshot's block or event.
import type { Sites } from "../sites.ts";
import { field, list, text } from "../fields.ts";

const NATIVE_FILE = /^(\?\?)?$|\.(cpp|cc|c|h|hpp|cu|cuh|so[.\d]*)$/;

/** A C++ name without its return type, its template's arguments and its parameters, which run to many lines. */
function nativeName(signature: string): string {
  let name = "";
  let depth = 0;
  for (const char of signature.replaceAll("(anonymous namespace)::", "").replaceAll("operator()", "operator")) {
    if (char === "(" && depth === 0) break;
    if (char === "<") depth++;
    else if (char === ">") depth--;
    else if (depth === 0) name += char;
  }
  return name.trim().split(" ").at(-1) || signature;
}

export class Stacks {
  readonly #sites: Sites;
  // A pickle shares objects by reference, so each is worked out once.
  readonly #frames = new Map<unknown, number>();
  readonly #plainSites = new Map<unknown, number>();

  constructor(sites: Sites) {
    this.#sites = sites;
  }

  #frame(raw: unknown): number {
    let frame = this.#frames.get(raw);
    if (frame !== undefined) return frame;
    const file = text(field(raw, "filename"));
    const name = text(field(raw, "name"));
    const line = Number(text(field(raw, "line")));
    frame = NATIVE_FILE.test(file)
      ? this.#sites.frame(nativeName(name))
      : this.#sites.frame(name, file, Number.isSafeInteger(line) && line > 0 ? line : 0);
    if (raw instanceof Map) this.#frames.set(raw, frame);
    return frame;
  }

  /** Older blocks keep their stack in a `history`. */
  siteOf(record: unknown): number {
    const frames = list(list(record, "history")[0] ?? record, "frames");
    const label = text(field(record, "user_metadata"));
    if (frames.length === 0) return this.labelOf(record);
    let site = label === "" ? this.#plainSites.get(frames) : undefined;
    site ??= this.#sites.site(label, this.#sites.stack(frames, (frame) => this.#frame(frame)));
    if (label === "" && record instanceof Map) this.#plainSites.set(frames, site);
    return site;
  }

  /** A site with only the label. It suits a free, whose stack is not the allocation's. */
  labelOf(record: unknown): number {
    const label = text(field(record, "user_metadata"));
    return label === "" ? 0 : this.#sites.site(label, []);
  }
}

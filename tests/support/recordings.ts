// Builds snapshots in PyTorch's layout from a few calls, for cases that no sample file has.
import { analyze } from "../../src/tools/analysis/analysis.ts";
import { readSnapshot } from "../../src/tools/trace/snapshot/read.ts";

export const sample = (name) => Deno.readFileSync(new URL(`../data/${name}`, import.meta.url));

/** From text such as "forward model.py:12". A name alone is a native frame. */
export function stack(...frames) {
  return frames.map((text) => {
    const [, name, filename = "??", line = 0] = /^(.*?)(?: (\S+):(\d+))?$/.exec(text);
    return { name, filename, line: Number(line) };
  });
}

/** Each buffer gets a segment of its own, which may be larger. */
export class FakeTorch {
  events = [];
  segments = [];
  #next = 2 ** 46;

  allocate(size, { segment = size, block = size, pool = [0, 0], stream = 0, frames = [], label } = {}) {
    const addr = this.#next;
    const state = "active_allocated";
    const blocks = [{ size: block, requested_size: size, state, frames, user_metadata: label }];
    if (segment > block) blocks.push({ size: segment - block, state: "inactive" });
    this.#next += 2 * segment;
    this.segments.push({ address: addr, total_size: segment, segment_pool_id: pool, stream, blocks });
    this.events.push({ action: "segment_alloc", addr, size: segment });
    this.events.push({ action: "alloc", addr, size, stream, frames, user_metadata: label });
    return { addr, size, stream, block: blocks[0], segment: this.segments.at(-1) };
  }

  free({ addr, size, stream, block }) {
    block.state = "active_pending_free";
    this.events.push({ action: "free_requested", addr, size, stream });
    const complete = () => {
      block.state = "inactive";
      this.events.push({ action: "free_completed", addr, size });
    };
    return { complete };
  }

  release(buffer) {
    this.free(buffer).complete();
    this.segments.splice(this.segments.indexOf(buffer.segment), 1);
    this.events.push({ action: "segment_free", addr: buffer.addr, size: buffer.segment.total_size });
  }

  fail(size, free = 0) {
    this.events.push({ action: "oom", size, device_free: free });
    return this;
  }

  snapshot() {
    return { segments: this.segments, device_traces: [this.events] };
  }

  analyze() {
    return analyze(readSnapshot(this.snapshot()));
  }
}

// The pool's and the service's figures, in Prometheus's text format.
import type { BudgetStats, PoolStats, SizeClassStats } from "@gpupool/cuda";
import type { Service } from "./service.ts";

export const CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8";

/** A field of some figures, the name of its metric, and its help. A name that ends in _total is a counter's. */
type Field<T> = readonly [
  key: { [K in keyof T]-?: T[K] extends number | undefined ? K : never }[keyof T],
  string,
  string,
];
type Sample = readonly [labels: string, value: number];

const LIVE: Field<Omit<SizeClassStats, "reservedBytes">>[] = [
  ["requestedBytes", "requested_bytes", "Live bytes, as asked for."],
  ["allocatedBytes", "allocated_bytes", "Live bytes, each buffer rounded up to 256."],
  ["liveBuffers", "live_buffers", "Buffers allocated and not yet freed."],
];

const SIZE_CLASS: Field<SizeClassStats>[] = [
  ...LIVE,
  ["reservedBytes", "reserved_bytes", "Bytes held: live, pending and free."],
];

const TRAFFIC: Field<PoolStats | BudgetStats>[] = [
  ["peakAllocatedBytes", "peak_allocated_bytes", "The most bytes ever allocated at once."],
  ["waitingAllocations", "waiting_allocations", "Calls of allocateAsync that are waiting."],
  ["allocations", "allocations_total", "Buffers ever allocated."],
  ["failedAllocations", "failed_allocations_total", "Requests for memory that were refused."],
];

const POOL: Field<PoolStats>[] = [
  ...SIZE_CLASS,
  ...TRAFFIC,
  ["peakRequestedBytes", "peak_requested_bytes", "The most bytes ever requested at once."],
  ["peakReservedBytes", "peak_reserved_bytes", "The most bytes ever held at once."],
  ["pendingBytes", "pending_bytes", "Bytes that are freed, but in use by a stream or a graph."],
  ["graphBytes", "graph_bytes", "The part of the pending bytes that graphs hold."],
  ["stagingBytes", "staging_bytes", "Pinned host memory for the pool's own copies."],
  ["largestFreeBlock", "largest_free_block_bytes", "The size of the largest free block."],
  ["backendCalls", "backend_calls_total", "Times that memory was taken from the GPU or given back."],
  ["pageMoves", "page_moves_total", "Times that a free page was mapped at a second address."],
];

const BUDGET: Field<BudgetStats>[] = [...LIVE, ...TRAFFIC, ["limit", "limit_bytes", "The cap on allocated bytes."]];

function label(name: string, value: string | number): string {
  return `{${name}="${String(value).replace(/[\\"]/g, "\\$&").replaceAll("\n", "\\n")}"}`;
}

function metric(name: string, help: string, samples: number | Sample[]): string {
  const lines = [`# HELP ${name} ${help}`, `# TYPE ${name} ${name.endsWith("_total") ? "counter" : "gauge"}`];
  if (typeof samples === "number") lines.push(`${name} ${samples}`);
  else lines.push(...samples.map(([labels, value]) => `${name}${labels} ${value}`));
  return `${lines.join("\n")}\n`;
}

/** A metric for each field, with a sample from each source. */
function metrics<T>(prefix: string, fields: Field<T>[], sources: [labels: string, figures: T][]): string[] {
  return fields.map(([key, name, help]) =>
    metric(`${prefix}_${name}`, help, sources.map(([labels, figures]) => [labels, Number(figures[key] ?? 0)]))
  );
}

/** Figures can be read while the pool is asleep, so monitoring has no gap. */
export function formatMetrics(service: Service): string {
  const { pool, budgets, batcher, prefixes } = service;
  const stats = pool.stats();
  const labelled = Object.entries(pool.bytesByLabel()).map(([name, bytes]): Sample => [label("label", name), bytes]);
  const steps = [...batcher.steps].map(([size, count]): Sample => [label("batch_size", size), count]);
  return [
    ...metrics("gpupool", POOL, [["", stats]]),
    ...metrics("gpupool_class", SIZE_CLASS, [
      [label("size", "small"), stats.small],
      [label("size", "large"), stats.large],
    ]),
    ...metrics("gpupool_budget", BUDGET, [...budgets].map(([name, budget]) => [label("tenant", name), budget.stats()])),
    metric("gpupool_labelled_bytes", "Live bytes under each label.", labelled),
    metric("gpupool_asleep", "1 if the pool is asleep.", Number(pool.asleep)),
    metric("decoder_accepting", "1 if new requests are taken.", Number(service.accepting)),
    metric("decoder_requests_in_flight", "Requests that are running or waiting.", service.inFlight.size),
    metric("decoder_abandoned_requests_total", "Requests whose clients left.", service.abandoned),
    metric("decoder_steps_total", "Decode steps.", steps),
    metric("decoder_prefix_hits_total", "Prompts that started from a cached prefix.", prefixes.hits),
    metric("decoder_prefix_evictions_total", "Cached prefixes that were dropped to make room.", prefixes.evictions),
  ].join("");
}

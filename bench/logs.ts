import { fileURLToPath } from "node:url";

/** PyTorch 2.11 ran these on random weights and data, under traces/record.py. */
const WORKLOADS = [
  "resnet50-train",
  "gpt2-train-varlen",
  "llama-lora-checkpoint",
  "llama-decode",
  "gnn-train",
  "vit-three-streams",
  "bert-serve",
  "table-queries",
];

function logsIn(folder: string): string[] {
  return WORKLOADS.map((name) => fileURLToPath(new URL(`${folder}/${name}.csv.gz`, import.meta.url)));
}

/** A few steps of each workload. */
export const LOGS: readonly string[] = logsIn("traces");
/** 125,000 to 412,000 operations of each, with other sizes. */
export const LONG_LOGS: readonly string[] = logsIn("traces/long");

export function logName(path: string): string {
  return path.replace(/^.*[\\/]/, "").replace(/\.csv(\.gz)?$/, "");
}

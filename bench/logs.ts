import { fileURLToPath } from "node:url";

/** The logs in bench/traces, recorded from PyTorch 2.11 running these workloads on random weights and data. */
export const LOGS: readonly string[] = [
  "resnet50-train",
  "gpt2-train-varlen",
  "llama-lora-checkpoint",
  "llama-decode",
  "gnn-train",
  "vit-three-streams",
  "bert-serve",
  "table-queries",
].map((name) => fileURLToPath(new URL(`traces/${name}.csv.gz`, import.meta.url)));

export function logName(path: string): string {
  return path.replace(/^.*[\\/]/, "").replace(/\.csv(\.gz)?$/, "");
}

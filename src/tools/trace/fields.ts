// Checked reading of parsed data, whose dictionaries are `Map`s if it was a pickle.
import { show } from "../../util/check.ts";
import { RecordingError } from "../analysis/recording.ts";

export function field(record: unknown, key: string): unknown {
  return record instanceof Map ? record.get(key) : (record as Record<string, unknown> | null | undefined)?.[key];
}

export function list(record: unknown, key: string): unknown[] {
  const value = field(record, key) ?? [];
  if (Array.isArray(value)) return value;
  throw new RecordingError(`"${key}" is ${show(value)}, not a list`);
}

export function whole(record: unknown, key: string, where: string, fallback?: number): number {
  const value = field(record, key) ?? fallback;
  if (Number.isSafeInteger(value) && (value as number) >= 0) return value as number;
  if (typeof value === "number" && value > Number.MAX_SAFE_INTEGER) {
    // Parsing has rounded it, so its last digits are not the file's.
    throw new RecordingError(`In ${where}, "${key}" is too large: about ${value.toPrecision(4)}; the most is 2^53 - 1`);
  }
  throw new RecordingError(`In ${where}, "${key}" is ${show(value)}, not a whole number`);
}

export function text(value: unknown): string {
  return typeof value === "string" || typeof value === "number" ? String(value) : "";
}

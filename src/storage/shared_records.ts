import { Uses } from "./uses.ts";

const records = new Map<string, WeakRef<Uses>>();
const registry = new FinalizationRegistry<string>((id) => records.get(id)?.deref() ?? records.delete(id));

/** The one record of uses that all of this thread's mappings of a shared buffer have. */
export function sharedRecord(id: string): Uses {
  const known = records.get(id)?.deref();
  if (known !== undefined) return known;
  const uses = new Uses();
  records.set(id, new WeakRef(uses));
  registry.register(uses, id);
  return uses;
}

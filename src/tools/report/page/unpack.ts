// Undoes render.ts's packing, in the browser.
import type { AllocationTable, Column } from "../../analysis/allocation_table.ts";
import { COLUMN_TYPES, type PackedColumn, type PackedData, type PageData } from "../data.ts";
import { fromPlanes } from "../planes.ts";

async function unpackColumn({ type, data }: PackedColumn): Promise<Column> {
  const text = atob(data);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const Type = COLUMN_TYPES[type];
  return new Type(fromPlanes(planes, Type.BYTES_PER_ELEMENT).buffer);
}

async function mapValues<A, B>(
  record: Record<string, A>,
  change: (value: A) => Promise<B>,
): Promise<Record<string, B>> {
  const entries = Object.entries(record).map(async ([key, value]) => [key, await change(value)]);
  return Object.fromEntries(await Promise.all(entries));
}

export async function unpack({ table, tables, sites, frames, ...rest }: PackedData): Promise<PageData> {
  return {
    ...rest,
    table: {
      ...table,
      ...await mapValues(tables, (columns) => mapValues(columns, unpackColumn)),
      sites: sites.map(({ label, frames: ids }) => ({ label, frames: ids.map((id) => frames[id]) })),
    } as unknown as AllocationTable,
  };
}

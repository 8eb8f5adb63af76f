// Undoes render.ts's packing, in the browser.
import type { Column } from "../../analysis/allocation_table.ts";
import { COLUMN_TYPES, type PackedColumn, type PackedData, type PageData } from "../data.ts";
import { fromPlanes } from "../planes.ts";

async function unpackColumn({ type, data }: PackedColumn): Promise<Column> {
  // Uint8Array.fromBase64 is missing from browsers of before late 2025.
  const text = atob(data);
  const bytes = new Uint8Array(text.length);
  for (let i = 0; i < text.length; i++) bytes[i] = text.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const planes = new Uint8Array(await new Response(stream).arrayBuffer());
  const Type = COLUMN_TYPES[type];
  return new Type(fromPlanes(planes, Type.BYTES_PER_ELEMENT).buffer);
}

export async function unpack(json: string): Promise<PageData> {
  const { data, sites, frames }: PackedData = JSON.parse(json);
  const { blocks, segments, graphMemory, levels } = data.table;
  const unpacking = [blocks, segments, graphMemory, levels].flatMap((columns: Record<string, unknown>) =>
    Object.keys(columns).map(async (name) => columns[name] = await unpackColumn(columns[name] as PackedColumn))
  );
  await Promise.all(unpacking);
  const whole = sites.map(({ label, frames: ids }) => ({ label, frames: ids.map((id) => frames[id]) }));
  return { ...data, table: { ...data.table, sites: whole } };
}

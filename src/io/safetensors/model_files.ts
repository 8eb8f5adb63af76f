// Finds a model's shards, from a file, an index or a folder, and checks them all.
import { dirname, isAbsolute, join, normalize, sep } from "node:path";
import { fileURLToPath } from "node:url";
import { findFile, quote } from "../../storage/files/file.ts";
import { show } from "../../util/check.ts";
import { isRecord, MOST_HEADER_BYTES, parseJson } from "./header.ts";
import { invalid, openShard, parsing, type Shard } from "./shard.ts";

type Filter = (name: string) => boolean;

const USUAL_NAMES = ["model.safetensors.index.json", "model.safetensors"];
const SHARD_NUMBER = /-\d+-of-(\d+)\.safetensors$/;

/** The one index or file in a folder. */
async function modelIn(folder: string): Promise<string> {
  const entries = await Array.fromAsync(Deno.readDir(folder));
  // macOS leaves a hidden "._" twin of each file on other systems' disks.
  const names = entries.map(({ name }) => name).filter((name) => !name.startsWith(".")).sort();
  const indexes = names.filter((name) => /\.safetensors\.index\.json$/i.test(name));
  const found = indexes.length > 0 ? indexes : names.filter((name) => /\.safetensors$/i.test(name));
  const usual = USUAL_NAMES.find((name) => found.includes(name));
  if (usual === undefined && found.some((name) => Number(SHARD_NUMBER.exec(name)?.[1]) > 1)) {
    throw new Deno.errors.NotFound(
      `Cannot load ${quote(folder)}. It has shards, but no ${USUAL_NAMES[0]} to list them.`,
    );
  }
  if (usual !== undefined || found.length === 1) return join(folder, usual ?? found[0]);
  if (found.length > 1) throw invalid(folder, `It has several models, ${show(found)}: give the path of one`);
  const other = names.find((name) => /\.(bin|pt|pth|ckpt|gguf)$/i.test(name));
  const instead = other === undefined ? "" : `, only the pickle or GGUF file ${show(other)}`;
  throw new Deno.errors.NotFound(`Cannot load ${quote(folder)}. It has no safetensors file${instead}.`);
}

/** The names of the tensors in each shard. A shard may be a link to anywhere, as in Hugging Face's cache. */
function parseIndex(bytes: Uint8Array): Map<string, string[]> {
  const { weight_map: map } = parseJson("It", bytes);
  if (!isRecord(map)) throw new TypeError('It is no index of shards, since it has no "weight_map"');
  const shards = new Map<string, string[]>();
  for (const [name, given] of Object.entries(map)) {
    if (typeof given !== "string") throw new TypeError(`The shard of ${show(name)} must be a path, not ${show(given)}`);
    const file = normalize(given.replaceAll("\\", "/"));
    if (isAbsolute(file) || /^[a-z]:/i.test(file) || file.split(sep).includes("..")) {
      throw new RangeError(`It puts ${show(name)} in ${show(given)}, which is outside its folder`);
    }
    if (!shards.has(file)) shards.set(file, []);
    shards.get(file)!.push(name);
  }
  return shards;
}

async function openListed(index: string, file: string, names: readonly string[]): Promise<Shard> {
  const shard = await openShard(join(dirname(index), file)).catch((cause) => {
    if (!(cause instanceof Deno.errors.NotFound)) throw cause;
    throw new Deno.errors.NotFound(`Cannot load ${quote(index)}. Its shard ${show(file)} is missing.`, { cause });
  });
  const wanted = new Set(names);
  const entries = shard.entries.filter(({ name }) => wanted.delete(name));
  const [absent] = wanted;
  if (absent !== undefined) throw invalid(index, `It puts ${show(absent)} in ${show(file)}, which has no such tensor`);
  return { ...shard, entries };
}

async function openIndex(path: string, filter: Filter): Promise<Shard[]> {
  const { size } = (await findFile(path)).info;
  if (size > MOST_HEADER_BYTES) throw invalid(path, `It has ${size} bytes, and an index may have ${MOST_HEADER_BYTES}`);
  const bytes = await Deno.readFile(path);
  const shards: Shard[] = [];
  for (const [file, all] of [...parsing(path, () => parseIndex(bytes))].sort(([a], [b]) => a < b ? -1 : 1)) {
    const names = all.filter((name) => filter(name));
    // A shard that is not needed need not be there.
    if (names.length > 0) shards.push(await openListed(path, file, names));
  }
  return shards;
}

/** Each shard has only the entries that are wanted. */
export async function openModel(given: string | URL, filter: Filter): Promise<Shard[]> {
  let path = typeof given === "string" ? given : fileURLToPath(given);
  if ((await Deno.stat(path)).isDirectory) path = await modelIn(path);
  if (/\.json$/i.test(path)) return await openIndex(path, filter);
  const shard = await openShard(path);
  return [{ ...shard, entries: shard.entries.filter(({ name }) => filter(name)) }];
}

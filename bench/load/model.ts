// A safetensors file with the tensors of Llama 3.1 8B: 291 of them, from 8 KiB to 1 GiB, and 15 GiB in all.
import { formatHeader } from "../../src/io/safetensors/header.ts";
import { writeAll } from "../../src/storage/files/file.ts";
import { seededRandom } from "../../src/util/random.ts";
import { MiB } from "../../src/util/size.ts";

const WIDTH = 4096;
const LAYER = {
  "input_layernorm": [WIDTH],
  "mlp.down_proj": [WIDTH, 14336],
  "mlp.gate_proj": [14336, WIDTH],
  "mlp.up_proj": [14336, WIDTH],
  "post_attention_layernorm": [WIDTH],
  "self_attn.k_proj": [1024, WIDTH],
  "self_attn.o_proj": [WIDTH, WIDTH],
  "self_attn.q_proj": [WIDTH, WIDTH],
  "self_attn.v_proj": [1024, WIDTH],
};

export async function writeModel(path: string): Promise<void> {
  const layers = Array.from({ length: 32 }, (_, layer) => layer)
    .flatMap((layer) =>
      Object.entries(LAYER).map(([name, shape]) => [`model.layers.${layer}.${name}`, shape] as const)
    );
  const shapes = [["lm_head", [128256, WIDTH]], ["model.embed_tokens", [128256, WIDTH]], ...layers, ["model.norm", [
    WIDTH,
  ]]] as const;
  let end = 0;
  const entries = shapes.map(([name, shape]) => {
    const bytes = (shape as readonly number[]).reduce((a, b) => a * b, 2);
    return { name: `${name}.weight`, dtype: "BF16" as const, shape, begin: end, end: end += bytes };
  });
  const random = seededRandom(1);
  const noise = new Uint8Array(16 * MiB + 2).map(() => random(256));
  using file = await Deno.create(path);
  await writeAll(file, formatHeader({ entries, metadata: { format: "pt" } }));
  for (let done = 0; done < end; done += noise.length) await writeAll(file, noise.subarray(0, end - done));
}

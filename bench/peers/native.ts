// Builds peer_replay.cpp against each native allocator that is installed.
import { dirname } from "node:path";
import { fileURLToPath } from "node:url";

/** A program that replays a log, and prints a `Result`. */
export interface Contender {
  readonly peer: string;
  readonly program: string;
  readonly env?: Record<string, string>;
}

const SOURCE = fileURLToPath(new URL("peer_replay.cpp", import.meta.url));

async function output(program: string, ...args: string[]): Promise<string> {
  const { success, stdout, stderr } = await new Deno.Command(program, { args }).output();
  if (!success) throw new Error(`${program}: ${new TextDecoder().decode(stderr).trim().split("\n").at(-1)}`);
  return new TextDecoder().decode(stdout).trim();
}

async function compile(path: string, ...flags: string[]): Promise<string> {
  const cuda = Deno.env.get("CUDA_HOME") ?? "/usr/local/cuda";
  const toolkit = [`-I${cuda}/include`, `-L${cuda}/lib64`, `-Wl,-rpath,${cuda}/lib64`, "-lcudart"];
  await output("g++", "-O3", "-DNDEBUG", "-std=c++17", SOURCE, "-o", path, ...flags, ...toolkit);
  return path;
}

async function torch(dir: string): Promise<Contender[]> {
  const script =
    "import importlib.util as u, sys; s = u.find_spec('torch'); print(s.origin) if s else sys.exit('no torch')";
  const root = dirname(await output("python3", "-c", script));
  const flags = ["-DPEER_TORCH", `-I${root}/include`, `-L${root}/lib`, `-Wl,-rpath,${root}/lib`, "-lc10_cuda", "-lc10"];
  const program = await compile(`${dir}/torch`, ...flags);
  return [
    { peer: "torch", program, env: { PYTORCH_CUDA_ALLOC_CONF: "" } },
    { peer: "torch-expandable", program, env: { PYTORCH_CUDA_ALLOC_CONF: "expandable_segments:True" } },
  ];
}

function rmm(): Contender[] {
  const program = Deno.env.get("PEER_RMM");
  if (!program) throw new Error("build it with bench/peers/build-rmm.sh FILE, and name that file in PEER_RMM");
  return [{ peer: "rmm-pool", program }];
}

/** Builds the peers in `dir`. `missing` names each one that could not be built, and why. */
export async function nativePeers(dir: string): Promise<{ peers: Contender[]; missing: string[] }> {
  const builders: Record<string, () => Contender[] | Promise<Contender[]>> = {
    "RMM": rmm,
    "PyTorch": () => torch(dir),
    "cudaMallocAsync": async () => [{ peer: "cuda-pool", program: await compile(`${dir}/cuda`) }],
  };
  const missing: string[] = [];
  const built = await Promise.all(
    Object.entries(builders).map(async ([name, build]) => {
      try {
        return await build();
      } catch (error) {
        missing.push(`${name} is missing (${(error as Error).message}).`);
        return [];
      }
    }),
  );
  return { peers: built.flat(), missing };
}

// A process's place among the ranks, as torchrun and its like give it; and starting the ranks without one of those.

export interface Place {
  readonly rank: number;
  readonly worldSize: number;
  readonly localRank: number;
  /** Where rank 0 listens. */
  readonly hostname: string;
  readonly port: number;
  readonly onOneMachine: boolean;
}

const VARIABLES = ["RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT"];
/** Once one rank has failed, the others have this long to say what they saw. */
const GRACE_MS = 10_000;

export function wholeNumber(name: string, text: string, least: number, most = Infinity): number {
  if (/^\d+$/.test(text) && Number(text) >= least && Number(text) <= most) return Number(text);
  const range = most === Infinity ? `of at least ${least}` : `from ${least} to ${most}`;
  throw new RangeError(`${name} must be a whole number ${range}, not ${JSON.stringify(text)}`);
}

/** Undefined if no launcher has started this process. */
export function placeFromEnvironment(): Place | undefined {
  const missing = VARIABLES.filter((name) => !Deno.env.get(name));
  if (missing.length === VARIABLES.length) return undefined;
  if (missing.length > 0) {
    throw new Error(`Set all of ${VARIABLES.join(", ")}, or none. Missing: ${missing.join(", ")}`);
  }
  const read = (name: string, least: number, most?: number) => wholeNumber(name, Deno.env.get(name)!, least, most);
  const worldSize = read("WORLD_SIZE", 1);
  const hostname = Deno.env.get("MASTER_ADDR")!;
  // torchrun keeps a store of its own at MASTER_PORT, and says so.
  const taken = Deno.env.get("TORCHELASTIC_USE_AGENT_STORE") === "True";
  return {
    rank: read("RANK", 0, worldSize - 1),
    worldSize,
    localRank: read("LOCAL_RANK", 0, worldSize - 1),
    hostname,
    port: read("MASTER_PORT", 1, 65535) + Number(taken),
    onOneMachine: /^(localhost|127\.[\d.]+|::1)$/.test(hostname) || Deno.env.get("LOCAL_WORLD_SIZE") === `${worldSize}`,
  };
}

function freePort(): number {
  using listener = Deno.listen({ hostname: "127.0.0.1", port: 0 });
  return listener.addr.port;
}

/** Runs Deno with `args` once for each rank, on loopback. Returns the exit code for all of them. */
export async function startRanks(count: number, args: string[]): Promise<number> {
  const common = { WORLD_SIZE: `${count}`, MASTER_ADDR: "127.0.0.1", MASTER_PORT: `${freePort()}` };
  const running = new Set(Array.from({ length: count }, (_, rank) => {
    const env = { ...common, RANK: `${rank}`, LOCAL_RANK: `${rank}` };
    return new Deno.Command(Deno.execPath(), { args, env }).spawn();
  }));
  const outcomes = await Promise.all([...running].map(async (child) => {
    const { success } = await child.status;
    running.delete(child);
    // A rank that dies before they have met leaves the others nothing to notice it by.
    if (!success) Deno.unrefTimer(setTimeout(() => running.forEach((other) => other.kill("SIGKILL")), GRACE_MS));
    return success;
  }));
  return outcomes.every(Boolean) ? 0 : 1;
}

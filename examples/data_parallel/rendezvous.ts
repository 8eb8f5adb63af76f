// The ranks meet at rank 0, which hands out NCCL's id. The connections then stay open, since NCCL does not always
// notice that a rank has died, and the kernel does: it closes that rank's end.
import type { Place } from "./launch.ts";

const MEETING_MS = 120_000;
const RETRY_MS = 50;
const GREETING = 0x67706f6f;
export const ID_BYTES = 128;

/** Undefined if the connection ends first. */
async function readExactly(connection: Deno.Conn, count: number): Promise<Uint8Array<ArrayBuffer> | undefined> {
  const bytes = new Uint8Array(count);
  for (let at = 0; at < count;) {
    const length = await connection.read(bytes.subarray(at)).catch(() => null);
    if (length === null) return undefined;
    at += length;
  }
  return bytes;
}

async function connect({ hostname, port }: Place, signal: AbortSignal): Promise<Deno.TcpConn> {
  while (!signal.aborted) {
    try {
      return await Deno.connect({ hostname, port, signal });
    } catch (error) {
      if (!(error instanceof Deno.errors.ConnectionRefused) && !signal.aborted) throw error;
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }
  throw new Error(`Rank 0 did not listen at ${hostname}:${port} within ${MEETING_MS / 1000} s`);
}

export class Rendezvous implements Disposable {
  id: Uint8Array<ArrayBuffer> = new Uint8Array();
  /** Set once a rank is known to have died. */
  failure: Error | undefined;
  /** By rank. Every rank but 0 has only rank 0. */
  readonly #peers = new Map<number, Deno.TcpConn>();
  readonly #farewells: Promise<void>[] = [];

  static async meet(place: Place, newId: () => Uint8Array<ArrayBuffer>): Promise<Rendezvous> {
    const rendezvous = new Rendezvous();
    const deadline = new AbortController();
    const timer = setTimeout(() => deadline.abort(), MEETING_MS);
    try {
      if (place.rank === 0) await rendezvous.#host(place, newId(), deadline.signal);
      else await rendezvous.#visit(place, deadline.signal);
    } finally {
      clearTimeout(timer);
    }
    return rendezvous;
  }

  async #host(place: Place, id: Uint8Array<ArrayBuffer>, deadline: AbortSignal): Promise<void> {
    const { worldSize, port, hostname } = place;
    const met = Promise.withResolvers<void>();
    this.id = id;
    if (worldSize === 1) return;
    using listener = Deno.listen({ hostname: place.onOneMachine ? hostname : "0.0.0.0", port });
    deadline.onabort = () => met.reject(new Error(`Only ${this.#peers.size + 1} of ${worldSize} ranks came in time`));
    const greet = async (connection: Deno.TcpConn): Promise<void> => {
      // A stranger that says nothing must not keep the process alive.
      connection.unref();
      const [greeting, rank, size] = new Uint32Array((await readExactly(connection, 12))?.buffer ?? new ArrayBuffer(0));
      if (greeting !== GREETING) return connection.close();
      if (size !== worldSize) throw new Error(`Rank ${rank} has a WORLD_SIZE of ${size}, and rank 0 of ${worldSize}`);
      if (rank === 0 || this.#peers.has(rank)) throw new Error(`Two processes are rank ${rank}`);
      connection.ref();
      this.#watch(rank, connection).then(() => this.failure && met.reject(this.failure));
      if (this.#peers.size === worldSize - 1) met.resolve();
    };
    const accept = async (): Promise<void> => {
      for await (const connection of listener) greet(connection).catch(met.reject);
    };
    accept().catch(met.reject);
    await met.promise;
    await Promise.all([...this.#peers.values()].map((peer) => peer.write(id)));
  }

  async #visit(place: Place, deadline: AbortSignal): Promise<void> {
    const connection = await connect(place, deadline);
    await connection.write(new Uint8Array(Uint32Array.of(GREETING, place.rank, place.worldSize).buffer));
    const id = await readExactly(connection, ID_BYTES);
    if (id === undefined) throw new Error("Rank 0 gave up before all the ranks had met");
    this.id = id;
    this.#watch(0, connection);
  }

  /** A rank that finishes sends one byte first. */
  #watch(rank: number, connection: Deno.TcpConn): Promise<void> {
    connection.setKeepAlive(true);
    this.#peers.set(rank, connection);
    const farewell = readExactly(connection, 1).then((byte) => {
      if (byte === undefined) {
        this.failure ??= new Error(`Rank ${rank} has ${rank === 0 ? "died, or lost another rank" : "died"}`);
      }
    });
    this.#farewells.push(farewell);
    return farewell;
  }

  /** Waits for the others to finish too. */
  async leave(): Promise<void> {
    await Promise.allSettled([...this.#peers.values()].map((peer) => peer.write(Uint8Array.of(1))));
    await Promise.all(this.#farewells);
    if (this.failure !== undefined) throw this.failure;
  }

  [Symbol.dispose](): void {
    for (const peer of this.#peers.values()) peer.close();
  }
}

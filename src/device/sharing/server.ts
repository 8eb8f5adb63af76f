// The owner's side of the handshake. It must not keep a finished program alive, and Deno can wait for a raw socket only
// in a way that would, so the kernel sends a signal instead. SIGURG is the one that no program dies of.
import { CudaError } from "../../../ffi/errors.ts";
import { libc } from "../../../ffi/libc.ts";
import { UnixSocket } from "../../../ffi/unix_socket.ts";
import type { Offer } from "./exchange.ts";
import type { Holders } from "./holders.ts";
import { isTextOf, socketName, type Token, VERSION } from "./token.ts";

/** Past this many peers that have connected and said nothing, the oldest is dropped. */
export const MOST_SILENT = 64;
/** How often silent peers are looked at before their time is up. */
const SWEEPS = 10;

interface Listing {
  readonly token: Token;
  readonly offer: Offer | undefined;
}

export class Server {
  readonly #listeners = new Map<UnixSocket, Listing>();
  /** Oldest first. */
  readonly #silent = new Map<UnixSocket, { listing: Listing; since: number }>();
  /** Of each event, with what to do when none are left, once its owner has closed it. */
  readonly #holders = new Map<Holders, (() => void) | undefined>();
  readonly #wake = () => this.#serve();
  readonly #patience: number;
  #sweeper: ReturnType<typeof setInterval> | undefined;

  /** `patience` is how many milliseconds a peer may say nothing. */
  constructor(patience: number) {
    this.#patience = patience;
  }

  /** Returns the token's socket, for `withdraw`. */
  publish(token: Token, offer: Offer | undefined): UnixSocket {
    const listener = UnixSocket.listen(socketName(token)).signalWhenReady();
    this.#listeners.set(listener, { token, offer });
    this.#listenWhileNeeded();
    return listener;
  }

  withdraw(listener: UnixSocket): void {
    const listing = this.#listeners.get(listener);
    if (!this.#listeners.delete(listener)) return;
    listener.close();
    for (const [peer, waiting] of this.#silent) if (waiting.listing === listing) this.#drop(peer);
    this.#listenWhileNeeded();
  }

  /** For an event whose token is published. */
  watch(holders: Holders): void {
    this.#holders.set(holders, undefined);
  }

  whenUnheld(holders: Holders, step: () => void): void {
    this.#holders.set(holders, step);
    // All that wait are counted, or they would pile up in a program that never lets its event loop turn.
    for (const [each, waiting] of this.#holders) if (waiting !== undefined) this.#count(each);
    this.#listenWhileNeeded();
  }

  #count(holders: Holders): void {
    const step = this.#holders.get(holders);
    if (holders.update() || step === undefined) return;
    try {
      step();
    } catch (error) {
      // There may be no caller to tell, so the next sweep tries again.
      if (error instanceof CudaError) return;
      throw error;
    }
    this.#holders.delete(holders);
    holders.close();
  }

  #listenWhileNeeded(): void {
    const needed = this.#listeners.size + this.#holders.size > 0;
    if (needed && this.#sweeper === undefined) {
      Deno.addSignalListener("SIGURG", this.#wake);
      Deno.unrefTimer(this.#sweeper = setInterval(this.#wake, this.#patience / SWEEPS));
    } else if (!needed && this.#sweeper !== undefined) {
      Deno.removeSignalListener("SIGURG", this.#wake);
      clearInterval(this.#sweeper);
      this.#sweeper = undefined;
    }
  }

  #serve(): void {
    for (const socket of UnixSocket.ready([...this.#silent.keys(), ...this.#listeners.keys()])) {
      const listing = this.#listeners.get(socket);
      if (listing === undefined) this.#hear(socket);
      else for (const peer of socket.acceptSameUser()) this.#admit(peer, listing);
    }
    for (const [peer, { since }] of this.#silent) if (performance.now() - since > this.#patience) this.#drop(peer);
    for (const holders of this.#holders.keys()) this.#count(holders);
    this.#listenWhileNeeded();
  }

  #admit(peer: UnixSocket, listing: Listing): void {
    this.#silent.set(peer.signalWhenReady(), { listing, since: performance.now() });
    this.#hear(peer);
    if (this.#silent.size > MOST_SILENT) this.#drop(this.#silent.keys().next().value!);
  }

  #hear(peer: UnixSocket): void {
    const request = peer.receive();
    if (request === undefined) return;
    const { token, offer } = this.#silent.get(peer)!.listing;
    if (offer !== undefined && isTextOf(token, request.text)) answer(peer, offer);
    this.#drop(peer);
  }

  #drop(peer: UnixSocket): void {
    this.#silent.delete(peer);
    peer.close();
  }
}

function answer(peer: UnixSocket, offer: Offer): void {
  let descriptor: number;
  try {
    descriptor = offer.describe();
  } catch (error) {
    // Nothing of the owner's program is running, so only the peer can be told.
    return peer.send({ text: JSON.stringify({ version: VERSION, error: (error as Error).message.slice(0, 200) }) });
  }
  peer.send({ text: JSON.stringify({ version: VERSION, ...offer.terms }), descriptor });
  libc().close(descriptor);
}

// CUDA leaves it undefined what an opened event does once its owner has destroyed it. So each opener stays connected to
// the owner until it is done, and the kernel hangs up for a process that dies.
import { UnixSocket } from "../../../ffi/unix_socket.ts";
import type { DescriptorObserver } from "./exchange.ts";

/** Those who have opened one event, as its owner sees them. */
export class Holders {
  readonly #event: bigint;
  readonly #listener: UnixSocket;
  readonly #peers = new Set<UnixSocket>();
  readonly #observer: DescriptorObserver | undefined;

  /** `peers` are those that the listener has already accepted. */
  constructor(event: bigint, listener: UnixSocket, peers: readonly UnixSocket[], observer?: DescriptorObserver) {
    this.#event = event;
    this.#listener = listener.signalWhenReady();
    this.#observer = observer;
    observer?.opened("holdersListener", listener.descriptor, event);
    for (const peer of peers) this.#admit(peer);
  }

  /** Takes in who has come and gone, and returns whether any are left. */
  update(): boolean {
    for (const peer of this.#listener.acceptSameUser()) this.#admit(peer);
    for (const peer of UnixSocket.ready([...this.#peers])) {
      this.#peers.delete(peer);
      this.#observer?.closing("holder", peer.descriptor);
      peer.close();
    }
    // One that there was no descriptor for is still waiting to be accepted.
    return this.#peers.size > 0 || UnixSocket.ready([this.#listener]).length > 0;
  }

  /** For when none are left. */
  close(): void {
    this.#observer?.closing("holdersListener", this.#listener.descriptor);
    this.#listener.close();
  }

  #admit(peer: UnixSocket): void {
    this.#observer?.opened("holder", peer.descriptor, this.#event);
    this.#peers.add(peer.signalWhenReady());
  }
}

// CUDA leaves it undefined what an opened event does once its owner has destroyed it. So each opener stays connected to
// the owner until it is done, and the kernel hangs up for one that dies.
import { libc } from "../../../ffi/libc.ts";
import { UnixSocket } from "../../../ffi/unix_socket.ts";
import { holdersSocketName, type Token } from "./token.ts";

/** Hears of the descriptors that are open, for a thread that may end without closing them. */
export interface DescriptorObserver {
  opened(descriptor: number): void;
  closing(descriptor: number): void;
}

/** Those who have opened one event, as its owner sees them. */
export class Holders {
  readonly #listener: UnixSocket;
  readonly #peers = new Set<UnixSocket>();
  readonly #observer: DescriptorObserver | undefined;

  constructor(token: Token, observer: DescriptorObserver | undefined) {
    this.#observer = observer;
    this.#listener = this.#keep(UnixSocket.listen(holdersSocketName(token)));
  }

  /** Takes in who has come and gone, and returns whether any are left. */
  update(): boolean {
    for (let peer = this.#listener.accept(); peer !== undefined; peer = this.#listener.accept()) {
      if (peer.peer().uid === libc().geteuid()) this.#peers.add(this.#keep(peer));
      else peer.close();
    }
    for (const peer of UnixSocket.ready([...this.#peers])) {
      this.#peers.delete(peer);
      this.#drop(peer);
    }
    // One that there was no descriptor for is still waiting to be accepted.
    return this.#peers.size > 0 || UnixSocket.ready([this.#listener]).length > 0;
  }

  /** For when none are left. */
  close(): void {
    this.#drop(this.#listener);
  }

  #keep(socket: UnixSocket): UnixSocket {
    this.#observer?.opened(socket.descriptor);
    return socket.signalWhenReady();
  }

  #drop(socket: UnixSocket): void {
    this.#observer?.closing(socket.descriptor);
    socket.close();
  }
}

// Each published token has a socket of its own. Whoever sends it the token gets the memory's descriptor back.
import { libc } from "../../../ffi/libc.ts";
import { processHasEnded } from "../../../ffi/proc.ts";
import { type Message, UnixSocket } from "../../../ffi/unix_socket.ts";
import {
  type Claim,
  type DescriptorObserver,
  type Exchange,
  type Hold,
  type Offer,
  type PublishedEvent,
  type Terms,
  withdrawn,
} from "./exchange.ts";
import { Holders } from "./holders.ts";
import { Server } from "./server.ts";
import { holdersSocketName, isSimulated, socketName, type Token } from "./token.ts";

/** How long either side waits for the other. */
const PATIENCE_MS = 10_000;

export class SocketExchange implements Exchange {
  readonly owner = String(Deno.pid);
  readonly #server: Server;
  readonly #observer: DescriptorObserver | undefined;
  readonly #patience: number;

  constructor(observer?: DescriptorObserver, patience = PATIENCE_MS) {
    this.#server = new Server(patience);
    this.#observer = observer;
    this.#patience = patience;
  }

  checkAvailable(os: string = Deno.build.os): void {
    if (os !== "linux") throw new Deno.errors.NotSupported(`Sharing GPU memory and events needs Linux, not ${os}`);
  }

  publish(token: Token, offer?: Offer): () => void {
    const listener = this.#server.publish(token, offer);
    this.#observer?.opened("descriptor", listener.descriptor);
    return () => {
      this.#observer?.closing("descriptor", listener.descriptor);
      this.#server.withdraw(listener);
    };
  }

  publishEvent(token: Token, event: bigint): PublishedEvent {
    using undo = new DisposableStack();
    const withdraw = undo.adopt(this.publish(token), (withdraw) => withdraw());
    const holders = new Holders(event, UnixSocket.listen(holdersSocketName(token)), [], this.#observer);
    undo.move();
    this.#server.watch(holders);
    return { withdraw, whenUnheld: (step) => this.#server.whenUnheld(holders, step) };
  }

  /** Takes over the holders of an event whose thread has ended, and runs a step as `whenUnheld` does. */
  adopt(event: bigint, listener: number, peers: readonly number[], step: () => void): void {
    const sockets = peers.map((peer) => new UnixSocket(peer));
    this.#server.whenUnheld(new Holders(event, new UnixSocket(listener), sockets, this.#observer), step);
  }

  hold(token: Token): Hold {
    using undo = new DisposableStack();
    // The hold comes first: if the token is still published afterwards, its owner has yet to count the holders.
    const held = UnixSocket.connect(holdersSocketName(token));
    if (held === "busy") throw notAnswering(token);
    if (held !== "absent") undo.use(held);
    using published = this.#connect(token);
    // An id may be another namespace's, and some sandboxes name the caller as the peer, so both have to agree.
    const sameProcess = token.owner === this.owner && published.peer().pid === Deno.pid;
    undo.move();
    // An owner with no such socket keeps its events for as long as it lives.
    if (held === "absent") return { sameProcess, release() {} };
    this.#observer?.opened("hold", held.descriptor);
    const release = () => {
      this.#observer?.closing("hold", held.descriptor);
      held.close();
    };
    return { sameProcess, release };
  }

  async claim(token: Token): Promise<Claim> {
    using socket = this.#connect(token);
    socket.send({ text: token.text });
    const deadline = performance.now() + this.#patience;
    for (let left = this.#patience; left > 0; left = deadline - performance.now()) {
      await socket.wait(left);
      const reply = socket.receive({ expected: true });
      if (reply !== undefined) return readReply(token, reply);
    }
    throw notAnswering(token);
  }

  /** Another user could have taken over the name of an owner that has gone, and is not told the secret. */
  #connect(token: Token): UnixSocket {
    if (isSimulated(token)) throw new TypeError("The token is from a simulated device, and this one is a real GPU");
    const socket = UnixSocket.connect(socketName(token));
    if (socket === "absent") throw gone(token);
    if (socket === "busy") throw notAnswering(token);
    const theirs = socket.peer().uid;
    const ours = libc().geteuid();
    if (theirs === ours) return socket;
    socket.close();
    throw new Deno.errors.PermissionDenied(`The token is user ${theirs}'s, and this process runs as user ${ours}`);
  }
}

function gone(token: Token): Error {
  if (!processHasEnded(Number(token.owner))) return withdrawn(token);
  return new Deno.errors.NotFound(
    `The token's owner, process ${token.owner}, has exited, or is on another machine or in another container. ` +
      "A token has to be opened while its owner lives.",
  );
}

function notAnswering({ owner }: Token): Error {
  return new Deno.errors.TimedOut(
    `The token's owner, process ${owner}, does not answer. It can only while its event loop turns, so not in a ` +
      "synchronous call such as outputSync(), nor in a Worker that has ended.",
  );
}

function readReply(token: Token, { text, descriptor }: Message): Claim {
  if (text === "") throw gone(token);
  const { error, ...terms } = JSON.parse(text) as Terms & { error?: string };
  if (descriptor !== undefined) return { terms, descriptor };
  throw new Error(`The token's owner could not pass the memory on: ${error ?? "this process has too many open files"}`);
}

// How a token gets from its owner to whoever opens it. A real GPU's go through sockets, and a simulated one's do not.
import type { Token } from "./token.ts";

/** What an opener has to know of shared memory. */
export interface Terms {
  /** The same for all the tokens of one buffer. */
  readonly id: string;
  /** The GPU's UUID. */
  readonly gpu: string;
  /** The size of the one page that holds the buffer, and where in that it lies. */
  readonly pageBytes: number;
  readonly offset: number;
  readonly byteLength: number;
  readonly readOnly: boolean;
}

export interface Offer {
  readonly terms: Terms;
  /** A new descriptor of the page. One that stayed open would be inherited by every child process. */
  describe(): number;
}

/** The descriptor is the receiver's to close. */
export interface Claim {
  readonly terms: Terms;
  readonly descriptor: number;
}

/** An event's token, as its owner has it. */
export interface PublishedEvent {
  withdraw(): void;
  /** After `withdraw`: runs a step as soon as no opener holds the event, which may be now. One that fails is run again. */
  whenUnheld(step: () => void): void;
}

/** Keeps an event's owner from destroying it. */
export interface Hold {
  readonly sameProcess: boolean;
  release(): void;
}

/** A token's socket, an opener's end of its hold, and the owner's sockets for an event's holders. */
export type SocketKind = "descriptor" | "hold" | "holdersListener" | "holder";

/** Hears of the descriptors that are open, for a thread that may end without closing them. */
export interface DescriptorObserver {
  opened(kind: SocketKind, descriptor: number, event?: bigint): void;
  closing(kind: SocketKind, descriptor: number): void;
}

export interface Exchange {
  /** For this exchange's tokens. */
  readonly owner: string;
  /** Throws where sharing cannot work. */
  checkAvailable(): void;
  /** Answers a token with an offer. Returns the call that withdraws it. */
  publish(token: Token, offer: Offer): () => void;
  claim(token: Token): Promise<Claim>;
  publishEvent(token: Token, event: bigint): PublishedEvent;
  /** Throws unless an event's token is still published, by this user. It needs nothing of the owner's event loop. */
  hold(token: Token): Hold;
}

export function withdrawn({ kind }: Token): Error {
  const how = kind === "memory" ? "freed the buffer or closed its pool" : "closed the event";
  return new Deno.errors.NotFound(`The token was withdrawn, or never given out: its owner has ${how}`);
}

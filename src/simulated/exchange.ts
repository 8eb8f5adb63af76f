import {
  type Claim,
  type Exchange,
  type Hold,
  type Offer,
  type PublishedEvent,
  withdrawn,
} from "../device/sharing/exchange.ts";
import { isSimulated, type Token } from "../device/sharing/token.ts";
import { nextTurn } from "../util/turn.ts";

/** Passes tokens among the simulated GPUs of one thread. It opens no socket, and needs no permission. */
export class SimulatedExchange implements Exchange {
  readonly owner = `sim${crypto.randomUUID().slice(0, 8)}`;
  readonly published = new Map<string, Offer | undefined>();
  readonly #events = new Map<string, { holds: Set<Hold>; whenUnheld?: () => void }>();

  checkAvailable(): void {}

  publish({ text }: Token, offer?: Offer): () => void {
    this.published.set(text, offer);
    return () => this.published.delete(text);
  }

  publishEvent(token: Token): PublishedEvent {
    this.#events.set(token.text, { holds: new Set() });
    const whenUnheld = (step: () => void) => {
      this.#events.get(token.text)!.whenUnheld = step;
      this.#count(token);
    };
    return { withdraw: this.publish(token), whenUnheld };
  }

  hold(token: Token): Hold {
    this.#verify(token);
    const { holds } = this.#events.get(token.text)!;
    const release = () => {
      holds.delete(hold);
      this.#count(token);
    };
    const hold = { sameProcess: true, release };
    holds.add(hold);
    return hold;
  }

  #count({ text }: Token): void {
    const { holds, whenUnheld } = this.#events.get(text)!;
    if (holds.size > 0 || whenUnheld === undefined) return;
    // With no timer here, a failure is thrown to whoever came last, whose release queue tries again.
    whenUnheld();
    this.#events.delete(text);
  }

  #verify(token: Token): void {
    if (!isSimulated(token)) throw new TypeError("The token is from a real GPU, and this device is simulated");
    if (token.owner !== this.owner) {
      throw new TypeError("The token is from a simulated device in another process or Worker, which cannot be reached");
    }
    if (!this.published.has(token.text)) throw withdrawn(token);
  }

  async claim(token: Token): Promise<Claim> {
    // A real owner answers on a later turn, by when it may have withdrawn the token.
    await nextTurn();
    this.#verify(token);
    const offer = this.published.get(token.text)!;
    return { terms: offer.terms, descriptor: offer.describe() };
  }
}

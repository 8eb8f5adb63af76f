import { type Claim, type Exchange, type Offer, withdrawn } from "../device/sharing/exchange.ts";
import { isSimulated, type Token } from "../device/sharing/token.ts";
import { nextTurn } from "../util/turn.ts";

/** Passes tokens among the simulated GPUs of one thread. It opens no socket, and needs no permission. */
export class SimulatedExchange implements Exchange {
  readonly owner = `sim${crypto.randomUUID().slice(0, 8)}`;
  readonly published = new Map<string, Offer | undefined>();

  checkAvailable(): void {}

  publish({ text }: Token, offer?: Offer): () => void {
    this.published.set(text, offer);
    return () => this.published.delete(text);
  }

  verify(token: Token): { sameProcess: boolean } {
    if (!isSimulated(token)) throw new TypeError("The token is from a real GPU, and this device is simulated");
    if (token.owner !== this.owner) {
      throw new TypeError("The token is from a simulated device in another process or Worker, which cannot be reached");
    }
    if (!this.published.has(token.text)) throw withdrawn(token);
    return { sameProcess: true };
  }

  async claim(token: Token): Promise<Claim> {
    // A real owner answers on a later turn, by when it may have withdrawn the token.
    await nextTurn();
    this.verify(token);
    const offer = this.published.get(token.text)!;
    return { terms: offer.terms, descriptor: offer.describe() };
  }
}

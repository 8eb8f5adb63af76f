// A transfer to or from a file takes many turns of the event loop, and other work cannot be made to wait for it. So it
// holds its bytes, and a use that would conflict is refused.
import type { StandingUse } from "../uses.ts";
import { View } from "../view.ts";

export class Claim implements Disposable {
  readonly view: View;
  readonly #use: StandingUse;
  readonly #transfer: Disposable | undefined;

  /** `call` is the method's name, for errors. */
  constructor(call: string, whole: View, offset: number, bytes: number, writes: boolean) {
    const { storage, storage: { uses } } = whole;
    const start = whole.start + offset;
    whole.checkLive();
    storage.stream.context.checkNotCapturing(`call ${call}`);
    storage.checkBacked?.(start, start + bytes);
    this.view = new View(storage, start, bytes);
    this.#use = {
      ...storage.useOf(writes, start, start + bytes),
      displaced: () => {
        const action = writes ? "use" : "write to";
        throw new TypeError(
          `Cannot ${action} ${storage.describe()} until ${call} has finished with it; await that first`,
        );
      },
    };
    uses.checkTransfers(this.#use);
    // A graph that conflicts now looks at the record before its next run.
    uses.recordGraphs(this.#use);
    uses.stand("transfers", this.#use);
    storage.handles++;
    this.#transfer = storage.owner.beginTransfer?.();
  }

  [Symbol.dispose](): void {
    this.#transfer?.[Symbol.dispose]();
    this.view.storage.uses.withdraw("transfers", this.#use);
    this.view.free();
  }
}

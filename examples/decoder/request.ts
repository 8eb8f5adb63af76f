// The checks on what a client sends to /generate.
import type { Job } from "./batcher.ts";
import { CONTEXT } from "./model.ts";
import { Refusal } from "./refusal.ts";

const LONGEST_TENANT = 64;

export interface Incoming {
  readonly query: URLSearchParams;
  readonly body: AsyncIterable<Uint8Array>;
  /** Aborts if the client leaves. */
  readonly signal: AbortSignal;
}

export async function readJob({ query, body, signal }: Incoming): Promise<Job> {
  const tenant = query.get("tenant") ?? "default";
  const tokens = query.get("tokens") ?? "16";
  const count = Number(tokens);
  const prompt = await readPrompt(body);
  if (tenant.length === 0 || tenant.length > LONGEST_TENANT) {
    throw new Refusal(400, `tenant must have 1 to ${LONGEST_TENANT} characters, not ${JSON.stringify(tenant)}`);
  }
  if (!/^\d+$/.test(tokens) || count === 0) {
    throw new Refusal(400, `tokens must be a whole number from 1 up, not ${JSON.stringify(tokens)}`);
  }
  if (prompt.length + count > CONTEXT) {
    const room = `a prompt of ${prompt.length} bytes leaves room for ${CONTEXT - prompt.length}`;
    throw new Refusal(400, `Cannot generate ${tokens} tokens: ${room} in the context of ${CONTEXT}`);
  }
  return { tenant, prompt, count, signal };
}

/** Each byte of the body is a token. A body that is too long is counted, but not kept. */
async function readPrompt(body: AsyncIterable<Uint8Array>): Promise<Uint8Array> {
  const prompt = new Uint8Array(CONTEXT - 1);
  let length = 0;
  for await (const chunk of body) {
    if (length + chunk.length <= prompt.length) prompt.set(chunk, length);
    length += chunk.length;
  }
  if (length === 0) throw new Refusal(400, "The prompt is empty: send it as the body");
  if (length > prompt.length) {
    throw new Refusal(413, `The prompt of ${length} bytes is too long: the most is ${prompt.length}`);
  }
  return prompt.slice(0, length);
}

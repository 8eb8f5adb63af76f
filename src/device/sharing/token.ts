// The text that stands for shared memory or a shared event: gpupool1.KIND.OWNER.NAME.SECRET, and for an event, more.
import { explainIfPosted, show } from "../../util/check.ts";

/** Of the tokens and of the handshake, which the README beside this file describes. */
export const VERSION = 1;

export type TokenKind = "memory" | "event";

export interface Token {
  readonly text: string;
  readonly kind: TokenKind;
  /** A process's id, or "sim" and a name for one thread's simulated GPUs. */
  readonly owner: string;
  /** Of its socket. Anyone can list those, so it must not give the secret away. */
  readonly name: string;
  readonly payload: readonly string[];
}

const FORM =
  /^gpupool1\.(memory|event)\.(\d{1,10}|sim[\da-f]{8})\.([\da-f]{16})\.([\da-f]{32}(?:\.[\da-f]{1,128}){0,3})$/;
const OPENERS = { memory: "openShared()", event: "openSharedEvent()" };

export function randomHex(bytes: number): string {
  return crypto.getRandomValues(new Uint8Array(bytes)).toHex();
}

/** An event opens without a word from its owner. Its name is a digest of the rest, so that its socket vouches for all. */
function digest(owner: string, rest: string): string {
  // Loading this takes longer than loading all of gpupool.
  return process.getBuiltinModule("node:crypto").createHash("sha256").update(`${owner}.${rest}`).digest("hex").slice(
    0,
    16,
  );
}

export function newToken(kind: TokenKind, owner: string, payload: readonly string[] = []): Token {
  const rest = [randomHex(16), ...payload].join(".");
  const name = kind === "event" ? digest(owner, rest) : randomHex(8);
  return { text: `gpupool${VERSION}.${kind}.${owner}.${name}.${rest}`, kind, owner, name, payload };
}

/** White space around it is ignored, since tokens come through pipes and files. */
export function parseToken(wanted: TokenKind, value: unknown): Token {
  const opener = OPENERS[wanted];
  if (value instanceof Promise) throw new TypeError(`${opener} takes a token, not a Promise: await share() first`);
  if (typeof value !== "string") {
    throw new TypeError(`${opener} takes a token, which is a string, not ${show(value)}${explainIfPosted(value)}`);
  }
  const text = value.trim();
  const version = /^gpupool(\d{1,9})\./.exec(text)?.[1] ?? VERSION;
  if (Number(version) !== VERSION) {
    throw new TypeError(`The token is of version ${version}, and this gpupool knows only version ${VERSION}`);
  }
  const [, kind, owner, name, rest] = FORM.exec(text) ?? [];
  if (kind === undefined || (kind === "event" && name !== digest(owner, rest))) {
    // Most of a damaged token's secret may be there, and errors end up in logs.
    const shown = show(text.replace(/[\da-f]{16}.*/s, "…"));
    throw new TypeError(`The token ${shown} is malformed: it is cut off or changed, or is none of gpupool's`);
  }
  if (kind !== wanted) {
    throw new TypeError(
      `The token is for shared ${kind === "event" ? "events" : "memory"}: give it to ${OPENERS[kind as TokenKind]}`,
    );
  }
  return { text, kind, owner, name, payload: rest.split(".").slice(1) };
}

export function isSimulated({ owner }: Token): boolean {
  return owner.startsWith("sim");
}

export function socketName({ name }: Token): string {
  return `gpupool${VERSION}-${name}`;
}

export function holdersSocketName(token: Token): string {
  return `${socketName(token)}-holders`;
}

/** It takes as long wherever the first difference is. */
export function isTextOf({ text }: Token, given: string): boolean {
  let differences = text.length ^ given.length;
  for (let i = 0; i < text.length; i++) differences |= text.charCodeAt(i) ^ given.charCodeAt(i);
  return differences === 0;
}

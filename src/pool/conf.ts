import { grantedVariable } from "../../ffi/environment.ts";
import { DEVICE_BACKENDS } from "../resources/backends.ts";
import { checkChoice, checkInteger, show } from "../util/check.ts";
import { parseSize } from "../util/size.ts";

const NAME = "GPUPOOL_CONF";

/** The most events that a history may keep. */
export const MOST_EVENTS = 10_000_000;

/** The options that the variable can set. */
export interface Conf {
  backend?: typeof DEVICE_BACKENDS[number];
  limit?: string;
  initialSize?: string;
  debug?: boolean;
  history?: boolean | { maxEvents?: number; stacks?: boolean };
}

/** A mistake of whoever set the variable, and not of the program. */
export class ConfError extends RangeError {}

function parseSwitch(what: string, text: string): boolean {
  if (/^(true|1|on|yes)$/i.test(text)) return true;
  if (/^(false|0|off|no)$/i.test(text)) return false;
  throw new RangeError(`${what} must be true or false, not ${show(text)}`);
}

function size(what: string, text: string): string {
  parseSize(what, text, 1);
  return text;
}

const KEYS: Record<string, (what: string, text: string) => Conf> = {
  backend: (what, text) => ({ backend: checkChoice(what, text.toLowerCase(), DEVICE_BACKENDS) }),
  expandable_segments: (what, text) => parseSwitch(what, text) ? { backend: "expandable" } : {},
  limit: (what, text) => ({ limit: size(what, text) }),
  initialSize: (what, text) => ({ initialSize: size(what, text) }),
  debug: (what, text) => ({ debug: parseSwitch(what, text) }),
  history(what, text): Conf {
    if (text.toLowerCase() === "stacks") return { history: { stacks: true } };
    if (!/^\d+$/.test(text) || Number(text) < 2) {
      return { history: parseSwitch(`${what}, if not a count or "stacks",`, text) };
    }
    return { history: { maxEvents: checkInteger(what, Number(text), 1, MOST_EVENTS) } };
  },
};

/** Reads settings such as "backend:expandable,limit:80%". */
export function parseConf(text: string): Conf {
  const options: Conf = {};
  const plain = (key: string) => key.toLowerCase().replaceAll("_", "");
  for (const item of text.split(",").filter((item) => item.trim() !== "")) {
    const [, given, value] = /^\s*([^:=]*?)\s*[:=]\s*(.*?)\s*$/s.exec(item) ?? [];
    if (given === undefined) throw new RangeError(`${NAME} takes key:value pairs, not ${show(item.trim())}`);
    const key = Object.keys(KEYS).find((key) => plain(key) === plain(given));
    if (key === undefined) {
      throw new RangeError(`Unknown key ${show(given)} in ${NAME}; it takes ${Object.keys(KEYS).join(", ")}`);
    }
    for (const [name, setting] of Object.entries(KEYS[key](`${given} in ${NAME}`, value))) {
      const earlier = options[name as keyof Conf];
      if (earlier !== undefined && JSON.stringify(earlier) !== JSON.stringify(setting)) {
        throw new RangeError(`${NAME} sets ${name} twice, differently`);
      }
      Object.assign(options, { [name]: setting });
    }
  }
  return options;
}

/** The defaults from the environment, if reading them is already allowed. */
export function confFromEnvironment(): Conf {
  try {
    return parseConf(grantedVariable(NAME) ?? "");
  } catch (error) {
    throw new ConfError((error as Error).message);
  }
}

import { parseArgs } from "node:util";
import { checkChoice, checkInteger, show } from "../../util/check.ts";

/** The user's mistake, shown without a stack trace. */
export class UsageError extends Error {}

/** A command ran, and its result is bad. */
export class Failure extends Error {
  readonly lines: readonly string[];

  constructor(...lines: string[]) {
    super(lines.join("\n"));
    this.lines = lines;
  }
}

export interface Command {
  readonly summary: string;
  readonly help: string;
  run(args: string[]): void | Promise<void>;
}

/** A command's parsed arguments. Each getter throws an error that names the flag. */
export class Flags {
  readonly positionals: string[];
  readonly #values: Record<string, unknown>;

  constructor(args: string[], spec: { values?: string[]; switches?: string[]; positionals?: string[] }) {
    const { values = [], switches = [], positionals = [] } = spec;
    const options = Object.fromEntries([
      ...values.map((name) => [name, { type: "string" }]),
      ...switches.map((name) => [name, { type: "boolean" }]),
    ]);
    // Not strict, which would refuse "--steps -1" with a message about dashes instead of about the value.
    const parsed = parseArgs({ args, options, strict: false, allowPositionals: true, tokens: true });
    for (const { name, value, inlineValue } of parsed.tokens.filter((token) => token.kind === "option")) {
      if (!Object.hasOwn(options, name)) throw new UsageError(`Unknown flag ${name.length > 1 ? "--" : "-"}${name}`);
      if (values.includes(name) && !inlineValue && (value === undefined || value.startsWith("--"))) {
        throw new UsageError(`--${name} needs a value`);
      }
      if (switches.includes(name) && inlineValue) {
        throw new UsageError(`--${name} takes no value, but has ${show(value)}`);
      }
    }
    const given = parsed.positionals;
    if (given.length > positionals.length) {
      throw new UsageError(`Unexpected argument ${show(given[positionals.length])}`);
    }
    if (given.length < positionals.length) throw new UsageError(`${positionals[given.length]} is missing`);
    this.positionals = given;
    this.#values = parsed.values;
  }

  get given(): string[] {
    return Object.keys(this.#values);
  }

  on(name: string): boolean {
    return this.#values[name] === true;
  }

  /** A flag's value through `parse`, whose errors are the user's. */
  get<T>(name: string, parse: (what: string, text: string) => T): T | undefined {
    const text = this.#values[name] as string | undefined;
    try {
      return text === undefined ? undefined : parse(`--${name}`, text);
    } catch (error) {
      throw new UsageError((error as Error).message);
    }
  }

  integer(name: string, least: number, most: number): number | undefined {
    return this.get(
      name,
      (what, text) => checkInteger(what, /^-?\d+(\.\d+)?$/.test(text) ? Number(text) : text, least, most),
    );
  }

  choice<T extends string>(name: string, choices: readonly T[]): T | undefined {
    return this.get(name, (what, text) => checkChoice(what, text, choices));
  }
}

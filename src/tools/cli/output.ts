// All that the commands print goes through here, since much of it comes from a file or from a file's name.

/** What a terminal would obey and not show: controls, line separators, and the marks that reorder text. */
const UNPRINTABLE = /[\p{Control}\p{Bidi_Control}\p{Line_Separator}\p{Paragraph_Separator}]/gu;

/** Escapes as JSON does, so a line of JSON stays valid and keeps its values. */
export function printable(text: string): string {
  return text.replace(UNPRINTABLE, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** Splits the program's own text. Text from a file must stay whole, so that its line ends are escaped. */
export function linesOf(text: string): string[] {
  return text.split("\n");
}

/** Each string makes exactly one line, whatever it holds. */
export function print(lines: readonly string[]): void {
  console.log("%s", lines.map(printable).join("\n"));
}

export function printError(lines: readonly string[]): void {
  console.error("%s", lines.map(printable).join("\n"));
}

// The only way in which text reaches the page: as text nodes, never as markup.
/// <reference lib="dom" />

export type Child = Node | string | false | undefined;

export function byId<T extends HTMLElement = HTMLElement>(id: string): T {
  return document.getElementById(id) as T;
}

export function fill(parent: Element, ...children: Child[]): void {
  parent.replaceChildren(...children.filter((child) => child !== false && child !== undefined));
}

export function element<Tag extends keyof HTMLElementTagNameMap>(
  tag: Tag,
  properties: Partial<HTMLElementTagNameMap[Tag]>,
  ...children: Child[]
): HTMLElementTagNameMap[Tag] {
  const made = Object.assign(document.createElement(tag), properties);
  fill(made, ...children);
  return made;
}

/** Unlike `disabled`, this leaves the keyboard's focus on a button that has just done its last step. */
export function setEnabled(button: HTMLElement, enabled: boolean): void {
  button.ariaDisabled = String(!enabled);
}

/** The project's own prose, in which backquotes set off code. */
export function prose(text: string): Child[] {
  return text.split("`").map((part, i) => i % 2 === 0 ? part : element("code", {}, part));
}

// Building elements, and bringing the page in line with them. A string only ever becomes text or an attribute's value.

/** @typedef {Node | string | false | null | undefined} Leaf */
/** @typedef {Leaf | Leaf[]} Child */
/** @typedef {Record<string, string | number | boolean | null | undefined | ((event: any) => unknown)>} Properties */

const HANDLERS = /** @type {const} */ (["onclick", "oninput", "onchange", "onsubmit", "onkeydown"]);

/**
 * @template {Element} E
 * @param {E} element
 * @param {Properties} properties
 * @param {Child[]} children
 */
function fill(element, properties, children) {
  for (const [name, value] of Object.entries(properties)) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : String(value));
  }
  for (const child of children.flat()) if (child) element.append(child);
  return element;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Properties} properties
 * @param {Child[]} children
 */
export function h(tag, properties = {}, ...children) {
  return fill(document.createElement(tag), properties, children);
}

/** @type {(tag: string, properties: Properties, ...children: Child[]) => Element} */
export const svg = (tag, properties, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);

/** @param {Node} node */
const keyOf = (node) => (node instanceof Element ? node.getAttribute("data-key") : null);

/**
 * Changes as little as it can, so that focus, selection, scrolling and what is being typed survive a refresh. An element
 * with a `data-key` is only ever matched with itself, so a button never comes to mean another row under the pointer.
 * @param {Element} old
 * @param {Element} fresh
 */
export function patch(old, fresh) {
  for (const name of old.getAttributeNames()) {
    if (!fresh.hasAttribute(name) && name !== "open") old.removeAttribute(name);
  }
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  if (old instanceof HTMLInputElement && old.hasAttribute("value") && old !== document.activeElement) old.value = old.defaultValue;
  if (old instanceof HTMLElement && fresh instanceof HTMLElement) {
    for (const name of HANDLERS) Object.assign(old, { [name]: fresh[name] });
  }
  const children = [...fresh.childNodes];
  const wanted = new Set(children.map(keyOf));
  for (const node of [...old.childNodes]) if (keyOf(node) !== null && !wanted.has(keyOf(node))) node.remove();
  const keyed = new Map([...old.childNodes].map((node) => [keyOf(node), node]));
  /** @type {ChildNode | null} */
  let next = old.firstChild;
  for (const child of children) {
    const key = keyOf(child);
    /** @type {ChildNode | null | undefined} */
    const known = key === null ? next : keyed.get(key);
    const node = known?.nodeName === child.nodeName && keyOf(known) === key ? known : child;
    if (node === next) next = node.nextSibling;
    else old.insertBefore(node, next);
    if (node === child) continue;
    if (node instanceof Element && child instanceof Element) patch(node, child);
    else if (node.nodeValue !== child.nodeValue) node.nodeValue = child.nodeValue;
  }
  while (next) {
    const spare = next;
    next = next.nextSibling;
    spare.remove();
  }
}

/** Shows what the page has now. */
export const redraw = () => void dispatchEvent(new Event("redraw"));

/** Fetches the page's data again, and shows it. */
export const reload = () => void dispatchEvent(new Event("reload"));

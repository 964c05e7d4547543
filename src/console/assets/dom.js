// Builds and updates elements. Strings only ever become text nodes and attribute values.

const SVG_TAGS = new Set(["svg", "path", "line"]);
const HANDLERS = /** @type {const} */ (["onclick", "onpointermove", "onpointerleave"]);
/** Control characters but tab and newline, line separators, and bidirectional controls. */
const UNSAFE = /(?![\t\n])[\p{Cc}\p{Bidi_Control}\u2028\u2029]/gu;

/**
 * Spells out the characters with which a name could hide or reorder the text around it.
 * @param {string} text
 */
export function visible(text) {
  return text.replace(UNSAFE, (letter) => `\\u{${letter.charCodeAt(0).toString(16)}}`);
}

/**
 * @param {Child} child
 * @returns {Node[]}
 */
function nodes(child) {
  if (Array.isArray(child)) return child.flatMap(nodes);
  if (child instanceof Node) return [child];
  if (child === null || child === undefined || child === false) return [];
  return [document.createTextNode(visible(String(child)))];
}

/**
 * Makes an element. A function among the attributes is an event handler, and false or null leaves
 * the attribute out.
 * @template {string} Tag
 * @param {Tag} tag
 * @param {Record<string, unknown>} attributes
 * @param {Child[]} children
 * @returns {Tag extends keyof HTMLElementTagNameMap ? HTMLElementTagNameMap[Tag] : Element}
 */
export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") Object.assign(element, { [name]: value });
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value !== null && value !== undefined) {
      element.setAttribute(name, String(value));
    }
  }
  for (const node of nodes(children)) element.append(node);
  return /** @type {any} */ (element);
}

/**
 * Makes `parent` show `children`. Nodes are updated in place, so that a refresh keeps the focus,
 * the selection and the scroll position.
 * @param {Element} parent
 * @param {Child[]} children
 */
export function render(parent, ...children) {
  const [shown, wanted] = [[...parent.childNodes], nodes(children)];
  for (const extra of shown.slice(wanted.length)) extra.remove();
  wanted.forEach((node, index) => {
    const old = shown[index];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof Element && node instanceof Element) update(old, node);
    else if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue;
  });
}

/**
 * @param {Element} old
 * @param {Element} wanted
 */
function update(old, wanted) {
  for (const name of old.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  for (const name of HANDLERS) Reflect.set(old, name, Reflect.get(wanted, name));
  render(old, [...wanted.childNodes]);
}

/** @param {string} id An element of index.html. */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

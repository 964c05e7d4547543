// Small pieces that many pages use.

import { byId, h, render, visible } from "./dom.js";
import { params, url } from "./urls.js";

/** @typedef {"good" | "warn" | "bad" | "plain"} Tone */

const TOAST_MS = 8000;
let toastTimer = 0;

/**
 * The top of a page. It also names the browser's tab.
 * @param {string} title
 * @param {Child} parent A link to the page above.
 * @param {Child[]} actions
 */
export function heading(title, parent, ...actions) {
  document.title = `${visible(title)} · Hayase`;
  return h(
    "div",
    { class: "heading" },
    h("div", {}, parent && h("p", { class: "parent" }, parent), h("h1", {}, title)),
    h("div", { class: "actions" }, actions),
  );
}

/**
 * @param {Tone} tone
 * @param {Child} text
 */
export function badge(tone, text) {
  return h("span", { class: `badge ${tone}` }, text);
}

/**
 * @param {Tone} tone
 * @param {Child[]} content
 */
export function notice(tone, ...content) {
  return h("div", { class: `notice ${tone}` }, content);
}

/** @param {unknown} error */
export function errorNotice(error) {
  const message = error instanceof Error ? error.message : String(error);
  return h("div", { class: "notice bad", role: "alert" }, message);
}

/** @param {[string, Child][]} figures Labels and values. */
export function stats(figures) {
  const tile = (/** @type {[string, Child]} */ [label, value]) =>
    h("div", {}, h("dt", {}, label), h("dd", {}, value));
  return h("dl", { class: "stats" }, figures.map(tile));
}

/**
 * @param {Child} title
 * @param {Child[]} content
 */
export function section(title, ...content) {
  return h("section", { class: "stack tight" }, h("h2", {}, title), content);
}

/**
 * Links to a page's tabs, and the content of the current one. The first is the default.
 * @param {Query} subject The parameters that all tabs keep.
 * @param {Record<string, () => Child>} contents By title.
 */
export function tabs(subject, contents) {
  const titles = Object.keys(contents);
  const current = titles.find((title) => title.toLowerCase() === params().tab) ?? titles[0];
  const links = titles.map((title) => {
    const href = url(location.pathname, { ...subject, tab: title.toLowerCase() });
    return h("a", { href, id: `tab-${title}`, "aria-current": title === current && "page" }, title);
  });
  return [h("nav", { class: "tabs", "aria-label": "Views" }, links), contents[current]()];
}

/**
 * @param {string} label
 * @param {() => void} onclick
 * @param {"primary" | "small" | null} [kind]
 */
export function button(label, onclick, kind) {
  return h("button", { type: "button", class: kind, onclick }, label);
}

/**
 * @param {string} label
 * @param {HTMLElement} control
 * @param {string} [hint]
 */
export function field(label, control, hint) {
  return h("label", {}, h("span", {}, label), control, hint && h("small", {}, hint));
}

/**
 * @param {string} name
 * @param {Record<string, unknown>} attributes
 */
export function input(name, attributes = {}) {
  const literal = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  return h("input", { name, ...literal, ...attributes });
}

/**
 * @param {string} name
 * @param {Record<string, string>} options Labels by value.
 * @param {string} [chosen]
 */
export function select(name, options, chosen) {
  const option = (/** @type {[string, string]} */ [value, label]) =>
    h("option", { value, selected: value === chosen }, label);
  return h("select", { name }, Object.entries(options).map(option));
}

/**
 * A form that is never sent by the browser.
 * @param {string} className
 * @param {(values: Record<string, string>) => void} submit
 * @param {Child[]} content
 */
export function form(className, submit, ...content) {
  const element = h("form", { class: className }, content);
  element.onsubmit = (event) => {
    event.preventDefault();
    submit(/** @type {Record<string, string>} */ (Object.fromEntries(new FormData(element))));
  };
  return element;
}

/** @param {Child[]} content Says for a while what has been done. */
export function toast(...content) {
  render(byId("toast"), h("p", {}, content));
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => render(byId("toast")), TOAST_MS);
}

/** @param {string} topic */
export function topicLink(topic) {
  return h("a", { href: url("/topic", { topic }) }, topic);
}

/** @param {string} group */
export function groupLink(group) {
  return h("a", { href: url("/group", { group }) }, group || "(empty id)");
}

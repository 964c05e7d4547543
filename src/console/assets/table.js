// Tables, and lists that the server filters, sorts and pages.

import { h } from "./dom.js";
import { count } from "./format.js";
import { live, refreshAll, sampleWarnings } from "./live.js";
import { here, params } from "./urls.js";
import { input } from "./widgets.js";

/**
 * @template Row
 * @param {Column<Row>[]} columns
 * @param {Row[]} rows
 * @param {(column: Column<Row>) => HTMLElement} [header]
 */
export function table(columns, rows, header = (column) => headerCell(column, column.title)) {
  const cells = (/** @type {Row} */ row) =>
    columns.map((column) => h("td", { class: classes(column) }, column.cell(row)));
  const head = h("thead", {}, h("tr", {}, columns.map(header)));
  const body = rows.map((row) => h("tr", {}, cells(row)));
  return h("div", { class: "card scroll" }, h("table", {}, head, h("tbody", {}, body)));
}

/** @param {Column<any>} column */
function classes({ numeric, minor }) {
  return [numeric && "numeric", minor && "minor"].filter(Boolean).join(" ") || null;
}

/**
 * @param {Column<any>} column
 * @param {Child} content
 * @param {string | false} [order]
 */
function headerCell(column, content, order) {
  return h("th", { scope: "col", class: classes(column), "aria-sort": order }, content);
}

/**
 * A link within a list. It changes the address and asks again, without opening the page anew.
 * @param {Query} changes
 * @param {Child} text
 */
function listLink(changes, text) {
  return h("a", { href: here(changes), "data-list": true }, text);
}

/**
 * @param {Column<any>} column
 * @param {string} sort A column's name, after a minus sign for descending order.
 */
function sortingHeader(column, sort) {
  if (!column.sort) return headerCell(column, column.title);
  const [up, down] = [column.sort, `-${column.sort}`];
  const order = (sort === up && "ascending") || (sort === down && "descending");
  const next = sort === up || (sort !== down && column.numeric) ? down : up;
  return headerCell(column, listLink({ sort: next, page: null }, column.title), order);
}

/** @param {Page<unknown>} list */
function pager({ page, pages, total }) {
  const step = (/** @type {number} */ to, /** @type {string} */ text) =>
    to >= 1 && to <= pages ? listLink({ page: to }, text) : h("a", {}, text);
  return h(
    "nav",
    { class: "pager", "aria-label": "Pages" },
    step(page - 1, "Previous"),
    h("span", {}, `Page ${count(page)} of ${count(pages)}, ${count(total)} in all`),
    step(page + 1, "Next"),
  );
}

/**
 * A live list with a filter. The filter, the order and the page are kept in the address.
 * @template Row
 * @param {PageContext} context
 * @param {{api: string, subject?: Query, noun: string, sort: string, columns: Column<Row>[]}} list
 */
export function pagedList(context, { api, subject, noun, sort, columns }) {
  const label = `Filter ${noun}`;
  const attributes = { type: "search", placeholder: label, "aria-label": label };
  const filter = input("filter", { ...attributes, class: "filter", value: params().filter });
  filter.oninput = () => {
    history.replaceState(null, "", here({ filter: filter.value, page: null }));
    refreshAll();
  };
  const query = () => {
    const given = params();
    return { ...subject, filter: given.filter, page: given.page, sort: given.sort ?? sort };
  };
  /** @param {Sampled & Page<Row>} list */
  const draw = (list) => {
    if (list.total === 0) {
      return h("p", { class: "card empty" }, filter.value ? `No ${noun} match.` : `No ${noun}.`);
    }
    const header = (/** @type {Column<Row>} */ column) => sortingHeader(column, query().sort);
    const warnings = h("div", { class: "stack tight" }, !subject && sampleWarnings(list));
    return [warnings, table(columns, list.rows, header), list.pages > 1 && pager(list)];
  };
  return h("div", { class: "stack tight" }, filter, live(context, api, query, draw));
}

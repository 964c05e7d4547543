// The dialog of every change: a form, then the change's effect, and only then a button to apply it.

import { post } from "./api.js";
import { h, render } from "./dom.js";
import { count } from "./format.js";
import { refreshAll } from "./live.js";
import { table } from "./table.js";
import { button, errorNotice, form, notice, toast } from "./widgets.js";

const MAX_PREVIEW_ROWS = 200;

/**
 * @typedef {object} Change
 * @property {string} title It also labels the button that applies the change.
 * @property {string} api
 * @property {Child[]} fields Without any, the effect is shown at once.
 * @property {(values: Record<string, string>) => object} request
 * @property {(values: Record<string, string>) => void} [onDone] Runs once the change is applied.
 */

/** @param {Preview} preview */
function effect({ summary, columns, rows, warnings }) {
  /** @type {Column<string[]>[]} */
  const cells = columns.map((title, index) => ({ title, cell: (row) => row[index] }));
  const left = rows.length - MAX_PREVIEW_ROWS;
  return [
    h("p", { class: "summary" }, summary),
    rows.length > 0 && table(cells, rows.slice(0, MAX_PREVIEW_ROWS)),
    left > 0 && h("small", {}, `And ${count(left)} more.`),
    warnings.map((warning) => notice("warn", warning)),
  ];
}

/** @param {Change} change */
export function changeDialog({ title, api, fields, request, onDone }) {
  const outcome = h("div", { class: "stack tight", tabindex: -1, "aria-live": "polite" });
  const submit = h("button", { class: "primary" });
  /** @type {string | null} The token of the preview on show. */
  let previewed = null;
  let edits = 0;

  /**
   * @param {string | null} token
   * @param {Child} shown
   */
  function show(token, shown) {
    previewed = token;
    render(outcome, shown);
    render(submit, token ? title : fields.length > 0 ? "Preview" : "Check again");
  }

  /** @param {Record<string, string>} values */
  async function preview(values) {
    const asked = edits;
    /** @type {Preview} */
    const reply = await post(`preview/${api}`, request(values));
    if (asked === edits) show(reply.token, effect(reply));
  }

  /**
   * @param {string} token
   * @param {Record<string, string>} values
   */
  async function apply(token, values) {
    const { message } = await post("apply", { token });
    dialog.close();
    toast(message);
    if (onDone) onDone(values);
    else refreshAll();
  }

  /** @param {Record<string, string>} values */
  async function proceed(values) {
    submit.disabled = true;
    const step = previewed ? apply(previewed, values) : preview(values);
    await step.catch((error) => show(null, errorNotice(error)));
    submit.disabled = false;
    // The focus goes to the effect, so that a repeated Enter cannot apply it unread.
    if (dialog.open) outcome.focus();
  }

  const buttons = h(
    "div",
    { class: "actions" },
    button("Cancel", () => dialog.close()),
    submit,
  );
  const name = h("h2", { id: "dialog-title" }, title);
  const content = form("stack", proceed, name, fields, outcome, buttons);
  content.oninput = () => {
    edits++;
    show(null, null);
  };
  const onclose = () => dialog.remove();
  const dialog = h("dialog", { "aria-labelledby": name.id, onclose }, content);
  show(null, null);
  document.body.append(dialog);
  dialog.showModal();
  if (fields.length === 0) proceed({});
}

// The form that asks for a Kafka user's name and password.

import { post } from "./api.js";
import { h, render } from "./dom.js";
import { errorNotice, field, form, heading, input } from "./widgets.js";

/** @param {() => void} then Runs once the cluster has accepted the user. */
export function loginPage(then) {
  const outcome = h("div");
  const password = { type: "password", required: true, autocomplete: "current-password" };
  return form(
    "card login stack",
    (values) => post("login", values).then(then, (error) => render(outcome, errorNotice(error))),
    heading("Log in", null),
    h("p", {}, "Use a Kafka user of this cluster. You can see and do what its ACLs allow."),
    field("User", input("user", { required: true, autocomplete: "username", autofocus: true })),
    field("Password", input("password", password)),
    outcome,
    h("button", { class: "primary" }, "Log in"),
  );
}

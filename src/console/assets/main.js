// Starts the page: finds out the session, and shows the page that the address names.

import { get, post } from "./api.js";
import { clusterPage } from "./cluster.js";
import { byId, h, render } from "./dom.js";
import { groupPage } from "./group.js";
import { groupsPage } from "./groups.js";
import { refreshAll, showOutage } from "./live.js";
import { loginPage } from "./login.js";
import { recordPage } from "./record.js";
import { topicPage } from "./topic.js";
import { topicsPage } from "./topics.js";
import { navigate } from "./urls.js";
import { badge, button } from "./widgets.js";

const RETRY_MS = 2000;
const SECTIONS = { Cluster: "/", Topics: "/topics", Groups: "/groups" };
/** @type {Record<string, [keyof typeof SECTIONS, (context: PageContext) => Child]>} */
const PAGES = {
  "/": ["Cluster", clusterPage],
  "/topics": ["Topics", topicsPage],
  "/topic": ["Topics", topicPage],
  "/record": ["Topics", recordPage],
  "/groups": ["Groups", groupsPage],
  "/group": ["Groups", groupPage],
};

/** @type {Session | null} */
let session = null;
let currentPage = new AbortController();

/**
 * @param {Session} current
 * @param {string | null} section
 */
function showHeader({ user, read_only }, section) {
  const links = Object.entries(SECTIONS).map(([title, href]) =>
    h("a", { href, "aria-current": title === section && "page" }, title),
  );
  render(byId("sections"), section && links);
  const logOut = button("Log out", () => post("logout", {}).finally(start), "small");
  render(
    byId("account"),
    read_only && badge("plain", "read-only"),
    user !== null && [h("span", {}, user), logOut],
  );
}

/** @param {boolean} movesFocus */
function showPage(movesFocus) {
  if (session === null) return;
  currentPage.abort();
  currentPage = new AbortController();
  document.querySelector("dialog")?.close();
  showOutage(null);
  const [main, focusedId] = [byId("main"), document.activeElement?.id];
  const [section, page] = PAGES[location.pathname];
  const context = { session, signal: currentPage.signal };
  const content = session.needs_login ? loginPage(start) : page(context);
  showHeader(session, session.needs_login ? null : section);
  main.replaceChildren(h("div", { class: "stack" }, content));
  // A tab or a form that led here keeps the focus, if the new page has it too.
  const kept = focusedId && focusedId !== main.id && document.getElementById(focusedId);
  if (kept) kept.focus();
  else if (session.needs_login) main.querySelector("input")?.focus();
  else if (movesFocus) {
    main.focus({ preventScroll: true });
    scrollTo(0, 0);
  }
}

async function start() {
  try {
    session = await get("session");
  } catch (error) {
    showOutage("The console is out of reach.", /** @type {Error} */ (error).message);
    setTimeout(start, RETRY_MS);
    return;
  }
  showPage(false);
}

/** @param {MouseEvent} event Follows links to pages without loading the document again. */
function followLink(event) {
  const link = event.target instanceof Element ? event.target.closest("a") : null;
  const isPlain = !(event.ctrlKey || event.metaKey || event.shiftKey || event.altKey);
  if (!link?.href || !isPlain || !(link.pathname in PAGES)) return;
  event.preventDefault();
  if (link.hash) byId("main").focus();
  else if ("list" in link.dataset) {
    history.replaceState(null, "", link.href);
    refreshAll();
  } else navigate(link.href);
}

/** @param {KeyboardEvent} event The slash key goes to the page's filter or search. */
function focusSearch(event) {
  const isTyping = event.target instanceof Element && event.target.closest("input, textarea");
  const search = document.querySelector("input[type=search]");
  if (event.key !== "/" || isTyping || !(search instanceof HTMLElement)) return;
  event.preventDefault();
  search.focus();
}

addEventListener("click", followLink);
addEventListener("keydown", focusSearch);
addEventListener("popstate", () => showPage(true));
addEventListener("loggedout", () => session?.needs_login || start());
start();

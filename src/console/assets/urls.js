// The addresses of pages. All of a page's state is in its query, so that any view can be shared.
// Names go in the query too, since a browser would resolve a group called ".." in a path.

/**
 * @param {string} path
 * @param {Query} query Empty values are left out.
 */
export function url(path, query = {}) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  const search = new URLSearchParams(given.map(([name, value]) => [name, String(value)]));
  return given.length > 0 ? `${path}?${search}` : path;
}

/** @returns {Record<string, string | undefined>} */
export function params() {
  return Object.fromEntries(new URLSearchParams(location.search));
}

/** @param {Query} changes The current page's address, with these changes. */
export function here(changes) {
  return url(location.pathname, { ...params(), ...changes });
}

/** @param {string} address Opens another page. */
export function navigate(address) {
  history.pushState(null, "", address);
  dispatchEvent(new Event("popstate"));
}

// Indents and colours JSON token by token. No value is parsed and printed again, so numbers keep
// every digit, and keys keep their order and their duplicates.

import { h } from "./dom.js";

const TOKEN = /"(?:[^"\\]|\\.)*"|[{}[\],:]|[^\s"{}[\],:]+/g;
/** Without this bound, deep nesting would make the indented text quadratic in size. */
const MAX_INDENT = 16;
/** Longer documents are not coloured, since each colour is an element. */
const MAX_COLOURED_TOKENS = 5000;

/** @param {string} text Why it is not JSON, or null if it is. */
export function jsonProblem(text) {
  try {
    JSON.parse(text);
    return null;
  } catch (error) {
    return /** @type {Error} */ (error).message;
  }
}

/**
 * @param {string} text Valid JSON.
 * @returns {Child}
 */
export function prettyJson(text) {
  const tokens = text.match(TOKEN) ?? [];
  const isColoured = tokens.length <= MAX_COLOURED_TOKENS;
  let depth = 0;
  const newline = () => `\n${"  ".repeat(Math.min(depth, MAX_INDENT))}`;
  const pieces = tokens.map((token, index) => {
    const [previous, next] = [tokens[index - 1], tokens[index + 1]];
    if (token === "{" || token === "[") {
      depth++;
      return next === "}" || next === "]" ? token : token + newline();
    }
    if (token === "}" || token === "]") {
      depth--;
      return previous === "{" || previous === "[" ? token : newline() + token;
    }
    if (token === ",") return token + newline();
    if (token === ":") return ": ";
    const kind = token.startsWith('"') ? (next === ":" ? "key" : "string") : "literal";
    return isColoured ? h("span", { class: `json-${kind}` }, token) : token;
  });
  return isColoured ? pieces : pieces.join("");
}

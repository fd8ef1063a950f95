// A cell is a script, where `import` does not work. This turns it into calls of the global `__import`.
"use strict";

const vm = require("node:vm");

const IMPORT = /(?<![\w$.])import(?:(?=\s*\()|\s*(?:([\w$\s{},*]+?)\s*from\s*)?("[^"\n]*"|'[^'\n]*'))/g;

function replacement(statement, clause, specifier) {
  if (!specifier) return "__import";
  const load = `await __import(${specifier})`;
  const named = clause?.match(/\{([^}]*)\}/)?.[1].replace(/\s+as\s+/g, ": ").replace(/\s+/g, " ");
  const namespace = clause?.match(/\*\s*as\s+([\w$]+)/)?.[1];
  const main = clause?.match(/^[\w$]+/)?.[0];
  const patterns = [main && `{ default: ${main} }`, named && `{${named}}`, namespace].filter(Boolean);
  const code = patterns.map((pattern) => `const ${pattern} = ${load};`).join(" ") || `void ${load};`;
  // Keeps the line numbers in stack traces.
  return code + statement.replace(/[^\n]/g, "");
}

function compiles(code) {
  try {
    new vm.Script(`async () => {${code}\n}`);
    return true;
  } catch {
    return false;
  }
}

function rewrite(code) {
  // A match is inside a string or a comment if the cell still compiles with a stray character before it.
  const isQuoted = (offset) =>
    compiles(code.replace(IMPORT, (...match) => (match[3] === offset ? "@" : "") + replacement(...match)));
  return code.replace(IMPORT, (...match) => (isQuoted(match[3]) ? match[0] : replacement(...match)));
}

module.exports = { rewrite };

// Asking for a key.

import { Problem, send, setKey } from "./api.js";
import { h, redraw } from "./dom.js";
import { explain } from "./widgets.js";

/** @returns {View} */
export function signIn() {
  let complaint = "";
  const field = () => /** @type {HTMLInputElement} */ (document.getElementById("key"));

  /** @param {Event} event */
  async function submit(event) {
    event.preventDefault();
    // People paste the whole line that "hibernal env" prints.
    const key = field().value.trim().replace(/^(export\s+)?[A-Z][A-Z0-9_]*_KEY=/, "");
    try {
      if (!/^[!-~]+$/.test(key)) throw new Problem("a key has no spaces or accents; paste it again", 401);
      await send("GET", ["overview"], { key, query: { limit: 1 } });
      setKey(key);
    } catch (error) {
      complaint = explain(error);
      redraw();
      field().select();
    }
  }

  const render = () =>
    h(
      "form",
      { class: "card sign-in", onsubmit: submit },
      h("img", { src: "/console/icon.svg", alt: "", width: 44, height: 44 }),
      h("h1", {}, "Sign in to Hibernal"),
      h("input", { hidden: true, autocomplete: "username", value: "hibernal" }),
      h("label", { for: "key" }, "API key"),
      h("input", { id: "key", type: "password", required: true, autofocus: true, autocomplete: "current-password" }),
      h("p", { role: "alert", class: "complaint" }, complaint),
      h("button", { class: "primary" }, "Sign in"),
      h("p", { class: "footnote" }, h("code", {}, "sudo hibernal env"), " on the server prints the first key. This tab keeps it until you close it."),
    );
  return { title: () => "Sign in", load: async () => {}, render, every: 3_600_000 };
}

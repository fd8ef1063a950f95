// Calling the native API. The key lasts as long as the tab, and goes only into a header that this script sets.

const STORED = "hibernal.key";

export class Problem extends Error {
  /**
   * @param {string} detail
   * @param {number} status 0 where the server did not answer.
   */
  constructor(detail, status) {
    super(detail);
    this.status = status;
  }
}

export const hasKey = () => sessionStorage.getItem(STORED) !== null;

/** @param {string | null} key */
export function setKey(key) {
  if (key === null) sessionStorage.removeItem(STORED);
  else sessionStorage.setItem(STORED, key);
  dispatchEvent(new Event("session"));
}

/**
 * @typedef {object} Options
 * @property {Record<string, string | number | null | undefined>} [query]
 * @property {object} [body]
 * @property {string} [key]
 */

/**
 * @param {string} method
 * @param {string[]} path The segments below `/api`.
 * @param {Options} options
 */
export async function send(method, path, { query = {}, body, key } = {}) {
  const pairs = Object.entries(query).flatMap(([name, value]) => (value == null ? [] : [[name, String(value)]]));
  const response = await fetch(`/api/${path.map(encodeURIComponent).join("/")}?${new URLSearchParams(pairs)}`, {
    method,
    headers: { authorization: `Bearer ${key ?? sessionStorage.getItem(STORED)}` },
    body: body && JSON.stringify(body),
    cache: "no-store",
    credentials: "omit",
  }).catch(() => {
    throw new Problem("the server does not answer", 0);
  });
  if (response.ok) return response;
  if (response.status === 401 && key === undefined) setKey(null);
  const problem = await response.json().catch(() => ({}));
  throw new Problem(problem.detail ?? `the server answered with ${response.status}`, response.status);
}

/** @type {(path: string[], query?: Options["query"]) => Promise<any>} */
export const get = async (path, query) => (await send("GET", path, { query })).json();

/** @type {(path: string[], body?: object) => Promise<any>} */
export const post = async (path, body = {}) => (await send("POST", path, { body })).json();

/**
 * The start of a body that may have no end.
 * @param {Response} response
 * @param {number} most In bytes.
 */
export async function beginning(response, most) {
  const [reader, chunks] = [response.body?.getReader(), /** @type {BlobPart[]} */ ([])];
  for (let size = 0; reader && size <= most; ) {
    const { value } = await reader.read();
    if (!value) break;
    chunks.push(value);
    size += value.length;
  }
  await reader?.cancel();
  const all = new Blob(chunks);
  return { text: await all.slice(0, most).text(), isCut: all.size > most };
}

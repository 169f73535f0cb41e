// A persistent queue of changes. Each stays in localStorage until the server has saved it, and they are sent in order.

import { buildApiUrl, sendRequest, sleep } from "./api.js";

const RETRY_DELAY_MILLISECONDS = 1000;

/**
 * A queued edit of a concept. Its keys and its body are a stored format: a queue can outlive an upgrade of the server.
 * @typedef {object} Change
 * @property {string} id The idempotency key, by which the server recognizes a retry.
 * @property {string} conceptId
 * @property {"words" | "marks" | "answer" | "undo" | "redo" | `classes/${string}`} kind The endpoint that applies it.
 * @property {object} [body] The request body.
 */

function isRetryable(error, change) {
  // A rejected description stays in its input field, so it need not block the annotations queued after it.
  return error.isOffline || error.isIndexNotReady || (error.isStorageError && change.kind !== "words");
}

/**
 * The queue of one workspace. It dispatches "applied" or "rejected" for each change, "blocked" before each retry, and
 * "drained" when it becomes empty.
 */
export class Outbox extends EventTarget {
  errorMessage = "";
  #isFlushing = false;
  #storageKey;
  #workspace;

  /**
   * @param {string} workspace
   * @param {string} repositoryId Keeps pending changes from a server that has another work directory on the same port.
   */
  constructor(workspace, repositoryId) {
    super();
    this.#storageKey = `outbox ${workspace} ${repositoryId}`;
    this.#workspace = workspace;
  }

  /**
   * The pending changes, oldest first. They are read from storage on each access, since another tab may add to them.
   * @type {Change[]}
   */
  get changes() {
    return JSON.parse(localStorage.getItem(this.#storageKey) ?? "[]");
  }

  set changes(changes) {
    localStorage.setItem(this.#storageKey, JSON.stringify(changes));
  }

  /**
   * Store a change and start sending it.
   * @param {string} conceptId
   * @param {Change["kind"]} kind
   * @param {object} [body]
   */
  enqueue(conceptId, kind, body) {
    const id = crypto.getRandomValues(new Uint32Array(2)).join("-");
    this.changes = [...this.changes, { id, conceptId, kind, body }];
    this.flush();
  }

  /** Send changes until the queue is empty. A call during a flush returns immediately. */
  async flush() {
    if (this.#isFlushing) return;
    this.#isFlushing = true;
    while (this.changes.length) await this.#sendChange(this.changes[0]);
    this.#isFlushing = false;
    this.errorMessage = "";
    this.#emit("drained");
  }

  async #sendChange(change) {
    const url = buildApiUrl(this.#workspace, change.kind, { concept_id: change.conceptId, change_id: change.id });
    const { summary, error } = await sendRequest("POST", url, change.body).then(
      (response) => ({ summary: response }),
      (requestError) => ({ error: requestError }),
    );
    if (error && isRetryable(error, change)) {
      this.errorMessage = error.isIndexNotReady ? "" : error.message;
      this.#emit("blocked");
      await sleep(RETRY_DELAY_MILLISECONDS);
      return;
    }
    this.errorMessage = "";
    this.changes = this.changes.filter(({ id }) => id !== change.id);
    this.#emit(error ? "rejected" : "applied", { ...change, summary, error });
  }

  #emit(type, detail) {
    this.dispatchEvent(new CustomEvent(type, { detail }));
  }
}

// Client state: the current route, the server's latest view, and the changes that this view does not reflect yet.

import { buildApiUrl, encodeParameters, sendRequest, sleep } from "./api.js";
import { Outbox } from "./outbox.js";

export const DEFAULT_CONCEPT_NAME = "My concept";

const POLL_INTERVAL_MILLISECONDS = 700;
const LISTINGS = ["all", "suggested", "annotated", "quality", "validation"];

/**
 * The navigation state, which is stored in the URL fragment.
 * @typedef {object} Route
 * @property {string} workspace
 * @property {string} [concept] The concept's name.
 * @property {string} listing One of `LISTINGS`.
 * @property {string} [label] The index of the label that filters the listing, or a row of the confusion matrix.
 * @property {string} [predicted] A column of the confusion matrix.
 * @property {number} page
 * @property {string} [image] The `getTileId` of the image that is open in the viewer, or "first" or "last".
 */

/**
 * The concept that an action applies to.
 * @typedef {{workspace: string, conceptId: string, name: string}} Target
 */

/**
 * Keep the displayed class of each unlabeled tile until the next sort. Otherwise a refit could change a prediction that
 * the user has already reviewed, and Confirm would save the new one.
 */
function keepReviewedPredictions(previousView, view) {
  const getKey = ({ concept, listing, summary }) =>
    JSON.stringify([concept.id, listing.orderVersion, summary.labels.map(({ value }) => value)]);
  if (!previousView || !view.concept.hasClasses || getKey(previousView) !== getKey(view)) return;
  const isPredicted = (tile) => !tile.annotations.length && tile.score !== null;
  const previousTiles = new Map(previousView.tiles.filter(isPredicted).map((tile) => [tile.digest, tile]));
  for (const tile of view.tiles.filter(isPredicted)) {
    const { label, score, boxes, reason } = previousTiles.get(tile.digest) ?? tile;
    Object.assign(tile, { label, score, boxes, reason });
  }
}

/** The state that all components render. It dispatches "changed" on each update, and "applied" or "rejected". */
export class Session extends EventTarget {
  /** The latest response of the `view` endpoint. `ViewBuilder.build_view` in views.py defines its keys. */
  view = null;
  /** The route for which `view` was fetched. */
  viewRoute = {};
  errorMessage = "";
  #orderVersion = null;
  #isSortPending = false;
  #appliedChanges = []; // Saved by the server, but not yet reflected in `view`.
  #latestRefreshId = 0;

  /** @param {object} config The response of the `config` endpoint. */
  constructor(config) {
    super();
    this.config = config;
    this.outboxes = Object.fromEntries(config.workspaces.map((name) => [name, this.#createOutbox(name)]));
    addEventListener("popstate", () => this.#onRouteChange());
    document.addEventListener("visibilitychange", () => {
      if (!document.hidden) this.refresh();
    });
  }

  /** Restore the last route, fetch its view, and send the changes that an earlier visit left in the outboxes. */
  start() {
    if (!location.hash) history.replaceState(null, "", localStorage.getItem(this.#routeStorageKey) ?? "");
    this.#onRouteChange();
    for (const outbox of Object.values(this.outboxes)) {
      if (outbox.changes.length) outbox.flush();
    }
  }

  /**
   * The current route. It is parsed from the URL, so that it survives a reload and the Back button.
   * @type {Route}
   */
  get route() {
    const parameters = new URLSearchParams(location.hash.slice(1));
    const { workspace, concept, listing, label, predicted, page, image } = Object.fromEntries(parameters);
    const defaultWorkspace = this.config.directoryName === null ? "samples" : "folder";
    return {
      workspace: this.config.workspaces.includes(workspace) ? workspace : defaultWorkspace,
      concept,
      listing: LISTINGS.includes(listing) ? listing : "all",
      label,
      predicted,
      page: Number.parseInt(page) || 1,
      image,
    };
  }

  /** Whether the tiles in `view` belong to a different route than the current one. */
  get isLoadingTiles() {
    return this.#differsFromViewRoute(["workspace", "concept", "listing", "label", "predicted", "page"]);
  }

  /** Whether another concept or workspace has been selected while `view` still shows the previous one. */
  get isLoadingConcept() {
    return !this.view || this.#differsFromViewRoute(["workspace", "concept"]);
  }

  /** Whether the next view will have a new order. */
  get isSortPending() {
    return this.#isSortPending;
  }

  /**
   * The displayed concept. An action reads this once, before any dialog or upload, and then addresses it by its id.
   * @type {Target}
   */
  get target() {
    if (this.isLoadingConcept) {
      throw new Error("The concept is still loading, so nothing was changed. Try again in a moment.");
    }
    return { workspace: this.viewRoute.workspace, conceptId: this.view.concept.id, name: this.view.concept.name };
  }

  /**
   * The changes to the displayed concept that `view` does not reflect yet, oldest first.
   * @type {import("./outbox.js").Change[]}
   */
  get pendingChanges() {
    const { workspace } = this.viewRoute;
    const appliedChanges = this.#appliedChanges.filter((change) => change.workspace === workspace);
    const queuedChanges = this.outboxes[workspace]?.changes ?? [];
    return [...appliedChanges, ...queuedChanges].filter((change) => change.conceptId === this.view?.concept.id);
  }

  /**
   * Update the route and fetch its view.
   * @param {Partial<Route>} updates A null value removes that key.
   * @param {{replace?: boolean}} [options] With `replace`, no history entry is added.
   */
  navigate(updates, { replace = false } = {}) {
    this.#writeRoute(updates, replace);
    this.#onRouteChange();
  }

  /**
   * Navigate to the first page of a concept.
   * @param {string | null} workspace Null selects the default workspace.
   * @param {string | null} [concept] The concept's name. Null selects the most recently modified one.
   */
  openConcept(workspace, concept) {
    this.navigate({ workspace, concept, listing: null, label: null, predicted: null, page: null, image: null });
  }

  /**
   * Queue a change to a concept.
   * @param {import("./outbox.js").Change["kind"]} kind
   * @param {object} [body]
   * @param {{sort?: boolean, target?: Target}} [options] The tiles keep their order, unless `sort` is set and no
   *   annotation follows this change.
   */
  submitChange(kind, body, { sort = false, target = this.target } = {}) {
    this.#isSortPending = sort;
    this.outboxes[target.workspace].enqueue(target.conceptId, kind, body);
    this.emitChanged();
  }

  /**
   * Send a request about a concept. It is rejected while queued changes could reach the server after it.
   * @param {Target} target
   * @param {string} method
   * @param {string} path
   * @param {Record<string, unknown>} [parameters]
   * @returns {Promise<any>} The result of `sendRequest`.
   */
  async sendConceptRequest({ workspace, conceptId }, method, path, parameters) {
    if (this.outboxes[workspace].changes.length) {
      throw new Error("Your last changes are still being saved. Try again in a moment.");
    }
    return sendRequest(method, buildApiUrl(workspace, path, { concept_id: conceptId, ...parameters }));
  }

  /** Fetch a view that is ordered by the concept's current version. */
  sortTiles() {
    this.#isSortPending = true;
    this.refresh();
    this.emitChanged();
  }

  /** Fetch the view, and poll while it is incomplete. A later call supersedes this one, whose response is dropped. */
  async refresh() {
    const refreshId = ++this.#latestRefreshId;
    while (!(await this.#fetchView(refreshId))) {
      await sleep(POLL_INTERVAL_MILLISECONDS);
      if (refreshId !== this.#latestRefreshId) return;
    }
  }

  /** Make every component render again. */
  emitChanged() {
    this.dispatchEvent(new Event("changed"));
  }

  /** Return true if polling can stop. */
  async #fetchView(refreshId) {
    const { workspace, concept, listing, label, predicted, page } = this.route;
    const reflectedChanges = [...this.#appliedChanges];
    const shouldSort = this.#isSortPending && !this.outboxes[workspace].changes.length;
    const pagination = shouldSort ? { page: 1 } : { page, order_version: this.#orderVersion };
    try {
      const parameters = { concept, listing, label, predicted, ...pagination };
      const view = await sendRequest("GET", buildApiUrl(workspace, "view", parameters));
      if (refreshId !== this.#latestRefreshId) return true;
      if (!view.concept) {
        await sendRequest("POST", buildApiUrl(workspace, "concepts", { name: DEFAULT_CONCEPT_NAME }));
        return this.#fetchView(refreshId);
      }
      // An annotation that was made during the request cancels the sort, so this order must not be shown.
      if (shouldSort && !this.#isSortPending) return this.#fetchView(refreshId);

      this.#appliedChanges = this.#appliedChanges.filter((change) => !reflectedChanges.includes(change));
      if (shouldSort) this.#isSortPending = false;
      this.#writeRoute({ workspace, concept: view.concept.name, page: view.listing.page }, true);
      keepReviewedPredictions(this.view, view);
      this.view = view;
      this.viewRoute = this.route;
      this.errorMessage = "";
      this.#orderVersion = view.listing.orderVersion;
      return !["indexing", "stopping"].includes(view.library.state);
    } catch (error) {
      this.errorMessage = error.message;
      return !error.isOffline;
    } finally {
      this.emitChanged();
    }
  }

  #differsFromViewRoute(keys) {
    const { route, viewRoute } = this;
    return keys.some((key) => route[key] !== viewRoute[key]);
  }

  #writeRoute(updates, replace) {
    const fragment = `#${encodeParameters({ ...this.route, ...updates })}`;
    if (replace) history.replaceState(null, "", fragment);
    else history.pushState(null, "", fragment);
    // A server that is started with --images opens on that directory, whichever workspace was shown last.
    const isRestorable = this.config.directoryName === null || this.route.workspace === "folder";
    if (isRestorable) localStorage.setItem(this.#routeStorageKey, location.hash);
  }

  get #routeStorageKey() {
    return `route ${this.config.directoryName ?? ""}`;
  }

  #onRouteChange() {
    if (this.#differsFromViewRoute(["workspace", "concept", "listing", "label", "predicted"])) {
      this.#orderVersion = null;
    }
    this.refresh();
    this.emitChanged();
  }

  #createOutbox(workspace) {
    const outbox = new Outbox(workspace, this.config.repositoryIds[workspace]);
    outbox.addEventListener("applied", ({ detail }) => {
      this.#appliedChanges.push({ ...detail, workspace });
      this.dispatchEvent(new CustomEvent("applied", { detail }));
    });
    outbox.addEventListener("rejected", ({ detail }) => {
      this.#isSortPending = false;
      this.dispatchEvent(new CustomEvent("rejected", { detail }));
    });
    outbox.addEventListener("blocked", () => this.emitChanged());
    outbox.addEventListener("drained", () => this.refresh());
    return outbox;
  }
}

// Controls that select, create, rename, delete and restore concepts.

import { buildApiUrl, sendRequest } from "./api.js";
import {
  $,
  cloneTemplate,
  formatCount,
  renderSelect,
  setText,
  showProgress,
  showPrompt,
  withErrorNotification,
} from "./dom.js";
import { DEFAULT_CONCEPT_NAME } from "./session.js";

const SAMPLE_CONCEPT_NAME = "Mountains";

/**
 * Create a concept on the server and navigate to it.
 * @param {import("./session.js").Session} session
 * @param {string} workspace
 * @param {string} name The server appends a number if this name is taken.
 * @param {File} [file] A concept file. Without it, the concept is empty.
 * @returns {Promise<import("./session.js").Target>}
 */
export async function createConcept(session, workspace, name, file) {
  const concept = await sendRequest("POST", buildApiUrl(workspace, "concepts", { name }), file);
  session.openConcept(workspace, concept.name);
  return { workspace, conceptId: concept.id, name: concept.name };
}

/**
 * Bind the event handlers of the concept controls.
 * @param {import("./session.js").Session} session
 * @returns {() => void} The render function.
 */
export function mountConceptControls(session) {
  let renderedTrashKey;

  async function createEmptyConcept() {
    const message = "Name the new concept. It can find one thing, or sort images into classes.";
    const name = await showPrompt(message, "Create", DEFAULT_CONCEPT_NAME);
    if (name !== null) await createConcept(session, session.route.workspace, name);
  }

  async function renameConcept() {
    const { target } = session;
    const message = `Rename “${target.name}”. A concept without classes uses its name as its keyword.`;
    const name = await showPrompt(message, "Rename", target.name);
    if (name === null) return;
    await session.sendConceptRequest(target, "POST", "rename", { name });
    session.navigate({ workspace: target.workspace, concept: name }, { replace: true });
  }

  async function deleteConcept() {
    const { target } = session;
    const annotatedImages = formatCount(session.view.concept.annotatedCount, "image");
    const message = `Move “${target.name}” to the trash, with its labels on ${annotatedImages}? `
      + "You can restore it from there. No image is deleted.";
    if ((await showPrompt(message, "Delete")) === null) return;
    await session.sendConceptRequest(target, "DELETE", "concepts");
    const { workspace, concept } = session.route;
    session.openConcept(workspace, concept === target.name ? null : concept);
  }

  async function createSampleConcept() {
    const target = await createConcept(session, "samples", SAMPLE_CONCEPT_NAME);
    const body = { images: session.config.sampleDigests, marks: [{ fits: true }] };
    session.submitChange("marks", body, { sort: true, target });
  }

  async function createPuzzle() {
    const name = await showProgress("Drawing a puzzle…", sendRequest("POST", buildApiUrl("shapeworld", "puzzle")));
    session.openConcept("shapeworld", name);
  }

  function createTrashRow(workspace, { id, name }) {
    const row = cloneTemplate("#trash-entry-template");
    $("span", row).textContent = name;
    $("button", row).ariaLabel = `Restore ${name}`;
    $("button", row).onclick = withErrorNotification(async () => {
      const restoredName = await sendRequest("POST", buildApiUrl(workspace, "restore", { entry_id: id }));
      session.openConcept(workspace, restoredName);
    });
    return row;
  }

  function renderTrash() {
    const { trash } = session.view;
    const { workspace } = session.viewRoute;
    const trashKey = JSON.stringify([workspace, trash]);
    if (trashKey === renderedTrashKey) return;
    renderedTrashKey = trashKey;
    $("#trash").hidden = !trash.length;
    setText("#trash summary", `Trash: ${formatCount(trash.length, "concept")}`);
    $("#trash > div").replaceChildren(...trash.map((entry) => createTrashRow(workspace, entry)));
  }

  function renderSolution(solution) {
    $("#solution").hidden = !solution;
    if ($("#solution p").textContent !== (solution ?? "")) $("#solution").open = false;
    $("#solution p").textContent = solution;
  }

  $("#concept").onchange = ({ target }) => session.openConcept(session.route.workspace, target.value);
  $("#new-concept").onclick = withErrorNotification(createEmptyConcept);
  $("#rename-concept").onclick = withErrorNotification(renameConcept);
  $("#delete-concept").onclick = withErrorNotification(deleteConcept);
  $("#try-samples").onclick = withErrorNotification(createSampleConcept);
  $("#new-puzzle").onclick = withErrorNotification(createPuzzle);

  return () => {
    const { conceptNames, concept } = session.view;
    const options = conceptNames.toSorted().map((name) => [name, name]);
    renderTrash();
    renderSelect($("#concept"), options, session.route.concept ?? concept.name);
    renderSolution(concept.solution);
  };
}

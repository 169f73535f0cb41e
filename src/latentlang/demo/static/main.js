// Entry point: mounts the components, and binds navigation and the global keyboard shortcuts.

import { buildApiUrl, sendRequest } from "./api.js";
import { mountClasses } from "./classes.js";
import { mountConceptControls } from "./concepts.js";
import { mountDescriptionForm } from "./description-form.js";
import {
  $,
  createElement,
  relocateMessages,
  renderSelect,
  setText,
  showChangeNotice,
  showNotification,
  showPrompt,
  withErrorNotification,
} from "./dom.js";
import { mountExports } from "./exports.js";
import { mountGrid, mountRecentAnnotations } from "./grid.js";
import { mountQuality } from "./quality.js";
import { Session } from "./session.js";
import { renderConnectionStatus, renderStatus } from "./status.js";
import { mountUploads } from "./uploads.js";
import { mountViewer } from "./viewer.js";

const config = await sendRequest("GET", buildApiUrl("", "config"));
const session = new Session(config);
const renderGrid = mountGrid(session);
const renderRecentAnnotations = mountRecentAnnotations(session);
const renderViewer = mountViewer(session);
const renderDescriptionForm = mountDescriptionForm(session);
const renderConceptControls = mountConceptControls(session);
const renderClasses = mountClasses(session);
const renderQuality = mountQuality(session);
const renderExports = mountExports(session);
mountUploads(session);

const workspaceTitles = { folder: config.directoryName, uploads: "Your uploads", samples: "Sample photographs" };
const workspaceOptions = Object.entries(workspaceTitles).filter(([name]) => config.workspaces.includes(name));
const lastRouteByTab = { photos: { workspace: null }, shapeworld: { workspace: "shapeworld" } };

function renderNavigation() {
  const { route } = session;
  const currentTab = route.workspace === "shapeworld" ? "shapeworld" : "photos";
  lastRouteByTab[currentTab] = route;
  document.body.classList.toggle("shapeworld", currentTab === "shapeworld");
  for (const tab in lastRouteByTab) $(`#${tab}-tab`).ariaCurrent = tab === currentTab;
  for (const button of $("#listings").children) button.ariaCurrent = button.value === route.listing;
  renderSelect($("#workspace"), workspaceOptions, route.workspace);
  $("#credits").hidden = route.workspace !== "samples";
}

function renderView() {
  const { view, viewRoute } = session;
  document.body.classList.toggle("localization", view.capabilities.localization);
  document.body.classList.toggle("uploads", view.capabilities.uploads);
  document.body.classList.toggle("has-classes", view.concept.hasClasses);
  document.body.classList.toggle("validation", viewRoute.listing === "validation");
  $("#try-samples").hidden = view.concept.isSearchable && viewRoute.workspace !== "samples";
  $("#rescan").hidden = viewRoute.workspace !== "folder" || view.library.state !== "ready";
  const hasUnsubmittedText = renderDescriptionForm();
  renderStatus(session, hasUnsubmittedText);
  renderConceptControls();
  renderClasses();
  renderExports(hasUnsubmittedText || session.pendingChanges.length > 0);
  renderQuality();
  renderGrid();
  renderRecentAnnotations();
  renderViewer();
}

function createIndexingHandler(action) {
  return withErrorNotification(async () => {
    await sendRequest("POST", buildApiUrl(session.viewRoute.workspace, `indexing/${action}`));
    session.refresh();
  });
}

async function adoptValidationLabels() {
  const { target, view } = session;
  const message = "These answers will teach the concept, after which this estimate no longer describes it. "
    + "To have the estimate in a model's card, export the model first.";
  if ((await showPrompt(message, "Use as labels")) === null) return;
  const { labels } = view.validation;
  const groups = view.tiles.map(({ digest }) => ({ images: [digest], marks: [{ fits: labels[digest] }] }));
  session.submitChange("marks", groups, { sort: true, target });
  session.navigate({ listing: "annotated", page: 1 });
}

function handleShortcut(event) {
  const isTyping = event.target.closest("input:not([type=checkbox]), select, dialog:not(#viewer)");
  if (isTyping || event.repeat || event.altKey || session.isLoadingConcept) return;
  const modifiers = (event.ctrlKey || event.metaKey ? "Control+" : "") + (event.shiftKey ? "Shift+" : "");
  const shortcut = modifiers + event.key.toLowerCase();
  if (["u", "Control+z"].includes(shortcut)) $("#undo").click();
  else if (["Shift+u", "Control+Shift+z", "Control+y"].includes(shortcut)) $("#redo").click();
  else if (shortcut === "r" && !$("#viewer").open) $("#sort").click();
  else return;
  event.preventDefault(); // Otherwise the browser would also undo the last edit of a text field.
}

session.addEventListener("changed", () => {
  renderNavigation();
  renderConnectionStatus(session);
  $(".columns").inert = $("#action-bar").inert = !session.view;
  for (const control of document.querySelectorAll("[data-requires-concept]")) control.inert = session.isLoadingConcept;
  if (session.view) renderView();
});
session.addEventListener("applied", ({ detail: { kind, summary } }) => {
  const prefix = { undo: "Undone: ", redo: "Redone: " }[kind] ?? "";
  if (summary) showChangeNotice(`${prefix}${summary}.`);
});
session.addEventListener("rejected", ({ detail: { kind, error } }) => {
  if (kind === "words") setText("#description-error", error.message);
  else if (kind === "classes/add") setText("#class-error", error.message);
  else showNotification(error.message);
});

for (const tab in lastRouteByTab) {
  $(`#${tab}-tab`).onclick = () => session.openConcept(lastRouteByTab[tab].workspace, lastRouteByTab[tab].concept);
}
for (const button of $("#listings").children) {
  button.onclick = () => session.navigate({ listing: button.value, label: null, predicted: null, page: 1 });
}
$("#workspace").onchange = ({ target }) => session.openConcept(target.value, session.route.concept);
$("#sort").onclick = $("#next-batch").onclick = () => session.sortTiles();
$("#undo").onclick = () => session.submitChange("undo");
$("#redo").onclick = () => session.submitChange("redo");
$("#adopt-answers").onclick = withErrorNotification(adoptValidationLabels);
$("#stop-indexing").onclick = createIndexingHandler("stop");
$("#resume-indexing").onclick = createIndexingHandler("restart");
$("#rescan").onclick = createIndexingHandler("restart");
document.addEventListener("keydown", handleShortcut);
document.addEventListener("toggle", relocateMessages, { capture: true });
$("#credits ul").append(...config.credits.map((credit) => createElement("li", { textContent: credit })));

session.start();

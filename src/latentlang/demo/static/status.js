// Status text: the summary of the results, the save status, the instructions and the indexing progress.

import { $, createElement, formatCount, formatNumber, formatPercent, setText } from "./dom.js";
import { getLabelName } from "./labels.js";

const START_INSTRUCTIONS = "Type some words, add an example, or press Yes under an image.";
const CLASS_INSTRUCTIONS = "To sort these images, type the names of your classes, separated by commas.";

function formatMatchCount({ summary, library, concept }) {
  if (summary.error) return "No answer.";
  if (library.state !== "ready") return "No images to search yet.";
  if (!concept.isSearchable) return `${formatCount(library.size, "image")}.`;
  if (!summary.scoredCount) return "The model cannot tell.";
  if (concept.hasClasses) {
    const classCount = summary.labels.slice(0, -1).filter(({ imageCount }) => imageCount).length;
    return `${formatNumber(summary.matchCount)} of ${formatNumber(library.size)} are in `
      + `${classCount} ${classCount === 1 ? "class" : "classes"}.`;
  }
  const verb = summary.matchCount === 1 ? "fits" : "fit";
  return `${formatNumber(summary.matchCount)} of ${formatNumber(library.size)} ${verb}.`;
}

function formatClassProgress({ summary, concept }) {
  if (!concept.annotatedCount) return "Sorted by the class names alone.";
  const labeledImages = `You have labelled ${formatCount(concept.annotatedCount, "image")}.`;
  if (summary.expectedAccuracy === null) return `${labeledImages} Measuring accuracy takes two labels in each class.`;
  if (summary.unmeasurableClasses.length) {
    const names = summary.unmeasurableClasses.map((name) => `“${name}”`).join(", ");
    return `${labeledImages} To measure the accuracy on all classes, label two images of ${names}.`;
  }
  return `${labeledImages} Expected accuracy: about ${formatPercent(summary.expectedAccuracy)}.`;
}

function formatSummaryDetails({ summary, concept, capabilities }) {
  const hasClassResults = concept.hasClasses && summary.scoredCount && capabilities.classes;
  if (hasClassResults) return formatClassProgress({ summary, concept });
  const ignoresExamples = concept.words && concept.annotatedCount && !capabilities.descriptionWithExamples;
  const sentences = [
    summary.error,
    summary.parsedQuery && `Read as ${summary.parsedQuery}.`,
    summary.note && `${summary.note}.`,
    !summary.scoredCount && summary.reason && `${summary.reason}.`,
    ignoresExamples && "With words, a Yes changes only its own image. Delete them to teach by examples.",
    !capabilities.description && "This model compares images without words, so it gives no description.",
  ];
  return sentences.filter(Boolean).join(" ");
}

function getValidationInstructions({ validation, listing, summary }) {
  if (!summary.scoredCount) return `There is no answer to check yet. ${START_INSTRUCTIONS}`;
  if (!validation) {
    return "A check needs a concept without classes, and images that have no label. Choose another concept, or add images.";
  }
  if (validation.report) return `${validation.report.join(" ")} An exported model's card reports this.`;
  return `How far can you trust it? Say Yes or No to each of these ${listing.count} images, and the outcome appears `
    + "here. They are drawn by chance, the model's answers are hidden, and yours teach it nothing.";
}

function getQualityInstructions({ summary, listing }, { label, predicted }) {
  const [row, column] = [summary.labels[label], summary.labels[predicted]];
  if (row && column) {
    return `${formatCount(listing.count, "image")} that you labelled “${getLabelName(row.value)}” and the model takes `
      + `for “${getLabelName(column.value)}”. Press the cell again to see the doubted labels.`;
  }
  if (!listing.count) return "The model doubts none of your labels.";
  return `The model doubts ${formatCount(listing.count, "label")}, the most doubted first. `
    + "Correct any that is a mistake, and leave those that are only difficult.";
}

function getInstructions(view, route) {
  const { summary, concept, library, capabilities, recentTiles } = view;
  const listingName = route.listing;
  if (listingName === "annotated") {
    if (concept.annotatedCount) return "Your labels, the latest first. Press a label again to remove it.";
    return "This concept has no labels yet.";
  }
  if (library.state !== "ready") return "";
  if (listingName === "validation") return getValidationInstructions(view);
  if (summary.error) return "Choose another concept, or press New.";
  if (!concept.isSearchable) {
    if (concept.annotatedCount) return `A No alone says too little. ${START_INSTRUCTIONS}`;
    if (!capabilities.classes) return START_INSTRUCTIONS;
    return `${CLASS_INSTRUCTIONS} To find one thing, ${START_INSTRUCTIONS.replace("Type", "type")}`;
  }
  if (listingName === "quality") return getQualityInstructions(view, route);
  if (!summary.scoredCount) {
    return "Take back an example that is unlike the others, or add images of the kind that this tab is for.";
  }
  if (recentTiles.some((tile) => tile.contradictsDescription)) {
    return "The sentence is false of each example in a dotted frame. Take it back, or change the words.";
  }
  if (listingName === "suggested") {
    return view.tiles.length
      ? "These labels will help most. Correct the wrong ones, then select all and confirm, and take the next batch. "
        + "Or press a number key for each, or C to confirm it."
      : "You have labelled every image. See them under “Your labels”.";
  }
  const filter = summary.labels[view.listing.label];
  if (filter) return `${formatCount(view.listing.count, "image")} in “${getLabelName(filter.value)}”. `
    + "Press it again in the list to see all images.";
  if (concept.hasClasses) {
    return "Press a class to see its images. To improve the result, go to “Label next”, or correct any image here.";
  }
  if (!summary.matchCount) {
    return "Nothing fits, and the nearest come first. Try plainer words, or press Yes under an image that you want.";
  }
  if (concept.words && !capabilities.descriptionWithExamples) {
    return "Where the model is wrong, change the words, or delete them and teach it by examples.";
  }
  const buttons = capabilities.negatives ? "Yes or No" : "Yes";
  return `Where the model is wrong, press ${buttons}. The images stay in place until you sort again.`;
}

function formatIndexingStatus({ state, encodedCount, totalCount, notes }, workspace) {
  const progress = `${formatNumber(encodedCount)} of ${formatNumber(totalCount)}`;
  switch (state) {
    case "indexing":
      return totalCount
        ? `Reading the images: ${progress}. Each is read only once. The first time, the model is downloaded too.`
        : "Looking for images…";
    case "stopping":
      return "Stopping after the present few images…";
    case "stopped":
      return `Stopped after ${progress}. What was read is kept.`;
    case "failed":
      return `The images could not be read. ${notes[0]}`;
    case "empty":
      return workspace === "shapeworld"
        ? "There are no scenes yet. Press “Draw a new puzzle”."
        : "There are no images here yet. Drop some here, or press “Add images to search”.";
    default:
      return "";
  }
}

function renderIndexingStatus(library, workspace) {
  const progressBar = $("#indexing progress");
  $("#indexing").hidden = library.state === "ready";
  setText("#indexing p", formatIndexingStatus(library, workspace));
  progressBar.hidden = !["indexing", "stopping", "stopped"].includes(library.state);
  if (library.totalCount) Object.assign(progressBar, { max: library.totalCount, value: library.encodedCount });
  else progressBar.removeAttribute("value");
  $("#stop-indexing").hidden = library.state !== "indexing";
  $("#resume-indexing").hidden = !["stopped", "failed"].includes(library.state);

  $("#skipped-files").hidden = library.state !== "ready" || !library.noteCount;
  setText("#skipped-files summary", `Not searched: ${formatCount(library.noteCount, "note")}`);
  $("#skipped-files ul").replaceChildren(...library.notes.map((note) => createElement("li", { textContent: note })));
}

/** Return why the displayed results are out of date, or "" if they are current. */
function formatStaleWarning(isFitPending, hasUnsubmittedText, hasStaleOrder) {
  if (isFitPending) return "Saving and refitting…";
  if (hasUnsubmittedText) return "Not applied. Press Search.";
  return hasStaleOrder ? "Saved. Not yet sorted." : "";
}

function formatSaveStatus({ view, pendingChanges }) {
  if (pendingChanges.length) return "Saving…";
  return view.validation ? `Saved. Answered ${view.validation.labeledCount} of ${view.listing.count}.` : "Saved.";
}

/**
 * Show the current connection or storage error, with the number of unsent changes.
 * @param {import("./session.js").Session} session
 */
export function renderConnectionStatus(session) {
  const outboxes = Object.values(session.outboxes);
  const errorMessage = outboxes.find((outbox) => outbox.errorMessage)?.errorMessage ?? session.errorMessage;
  const unsentCount = outboxes.flatMap((outbox) => outbox.changes).length;
  const queueStatus = ` This browser keeps ${formatCount(unsentCount, "change")}, and will save all when it can.`;
  setText("#connection-error", errorMessage && unsentCount ? errorMessage + queueStatus : errorMessage);
}

/**
 * Render the toolbar, the instructions and the indexing progress.
 * @param {import("./session.js").Session} session
 * @param {boolean} hasUnsubmittedText Whether the description form differs from the concept's saved text.
 */
export function renderStatus(session, hasUnsubmittedText) {
  const { view, viewRoute, route, pendingChanges } = session;
  // A validation label ("answer") does not change the concept.
  const isFitPending = pendingChanges.some(({ kind }) => kind !== "answer") || route.concept !== viewRoute.concept;
  const hasStaleOrder = view.listing.orderVersion !== view.concept.version;
  const staleWarning = formatStaleWarning(isFitPending, hasUnsubmittedText, hasStaleOrder);
  document.body.classList.toggle("stale-results", isFitPending || hasUnsubmittedText);
  setText("#save-status", staleWarning || formatSaveStatus(session));
  $("#save-status").classList.toggle("stale", Boolean(staleWarning));
  $("#sort").classList.toggle("primary", hasStaleOrder);
  const { undoSummary, redoSummary } = view.concept;
  const isValidation = viewRoute.listing === "validation";
  $("#undo").disabled = !(undoSummary || isFitPending) || isValidation;
  $("#redo").disabled = !(redoSummary || pendingChanges.some(({ kind }) => kind === "undo")) || isValidation;
  $("#undo").title = undoSummary ? `Undo: ${undoSummary}` : "";
  $("#redo").title = redoSummary ? `Redo: ${redoSummary}` : "";
  $("#next-batch").hidden = viewRoute.listing !== "suggested" || !view.tiles.length;
  $("#adopt-answers").hidden = !view.validation?.report;
  $("#listings [value=validation]").hidden = view.concept.hasClasses;
  $("#listings [value=quality]").hidden = !view.capabilities.classes; // Only the model for photographs cross-validates.

  const matchCount = formatMatchCount(view);
  const description = view.summary.description.replace(/ \.$/, "");
  const details = formatSummaryDetails(view);
  setText("#match-count", matchCount);
  setText("#description", description);
  setText("#summary-details", details);
  setText("#viewer-summary", [matchCount, description].filter(Boolean).join(" · "));
  setText("#validation-report", view.validation?.report?.join(" ") ?? "");
  setText("#instructions", getInstructions(view, viewRoute));
  renderIndexingStatus(view.library, viewRoute.workspace);
}

// The form for a concept's description and its `without` text. Unsubmitted text is kept in localStorage.

import { createConcept } from "./concepts.js";
import { $, formatCount, setText, showChoice, withErrorNotification } from "./dom.js";
import { DEFAULT_CONCEPT_NAME } from "./session.js";

const EMPTY_QUERY_MESSAGE = "Type what you are looking for, add an example, or press Yes under an image.";
const MAX_DERIVED_NAME_LENGTH = 40;

/** Return a valid concept name that consists of the letters and digits of `description`. */
function deriveConceptName(description) {
  const words = description.match(/[\p{L}\p{M}\p{N}]+/gu) ?? [];
  return [...words.join(" ")].slice(0, MAX_DERIVED_NAME_LENGTH).join("").trim() || DEFAULT_CONCEPT_NAME;
}

/**
 * Bind the form's event handlers.
 * @param {import("./session.js").Session} session
 * @returns {() => boolean} The render function. It returns whether the inputs differ from the concept's saved text.
 */
export function mountDescriptionForm(session) {
  const form = $("#description-form");
  const inputs = [$("#description-input"), $("#without-input")];
  let renderedStorageKey;

  const getStorageKey = () => `typed ${session.viewRoute.workspace} ${session.view.concept.id}`;
  const getInputValues = () => inputs.map((input) => input.value);

  form.oninput = () => {
    localStorage.setItem(getStorageKey(), JSON.stringify(getInputValues()));
    session.emitChanged();
  };

  /** Return the concept that receives `description`, or null. New words may be unrelated to the existing labels. */
  async function chooseTarget(description) {
    const { target, view: { concept, capabilities } } = session;
    const hasNewWords = description.trim() && description.trim() !== concept.words;
    if (!(hasNewWords && concept.annotatedCount && capabilities.descriptionWithExamples)) return target;
    const message = `“${concept.name}” has labels on ${formatCount(concept.annotatedCount, "image")}, `
      + `which would affect a search for “${description.trim()}”.`;
    const choice = await showChoice(message, ["Start a new concept", "Keep the labels"]);
    if (choice !== 0) return choice === null ? null : target;
    const storageKey = getStorageKey();
    const newTarget = await createConcept(session, target.workspace, deriveConceptName(description));
    localStorage.setItem(`typed ${newTarget.workspace} ${newTarget.conceptId}`, JSON.stringify(getInputValues()));
    localStorage.removeItem(storageKey);
    return newTarget;
  }

  form.onsubmit = withErrorNotification(async (event) => {
    event.preventDefault();
    const [description, without] = getInputValues();
    if (!description.trim() && !without.trim() && !session.view.concept.isSearchable) {
      setText("#description-error", EMPTY_QUERY_MESSAGE);
      return;
    }
    const target = await chooseTarget(description);
    if (!target) return;
    setText("#description-error", "");
    session.submitChange("words", { words: description, without: [without] }, { sort: true, target });
    const { listing, label } = session.route;
    if (listing !== "all" || label) session.navigate({ listing: "all", label: null, predicted: null, page: 1 });
  });

  return () => {
    const { capabilities, concept, summary } = session.view;
    const storageKey = getStorageKey();
    const savedValues = [concept.words, concept.without.join(", ")];
    // A model that classifies by its inferred sentence alone shows that sentence, so that one word can be changed.
    const inferredSentence = capabilities.descriptionWithExamples ? "" : summary.description.replace(/ ?\.$/, "");
    const defaultValues = savedValues.with(0, concept.words || inferredSentence);
    const draftValues = JSON.parse(localStorage.getItem(storageKey)) ?? defaultValues;
    const matchesDraft = (values) => draftValues.every((text, index) => text.trim() === values[index]);
    const isSaved = concept.hasClasses || matchesDraft(savedValues) || matchesDraft(defaultValues);
    const isBeingCleared = document.activeElement === inputs[0] && !inputs[0].value.trim() && inferredSentence;
    if (isSaved && !isBeingCleared) localStorage.removeItem(storageKey);
    inputs.forEach((input, index) => {
      if (input.value.trim() !== draftValues[index].trim()) input.value = draftValues[index];
    });

    if (storageKey !== renderedStorageKey) setText("#description-error", "");
    renderedStorageKey = storageKey;
    form.hidden = !capabilities.description || concept.hasClasses;
    $("#without-field").hidden = !capabilities.without;
    const isShapeWorld = session.viewRoute.workspace === "shapeworld";
    $("#description-input").placeholder = isShapeWorld ? "a red circle is above a square" : "a dog in the snow";
    return !isSaved;
  };
}

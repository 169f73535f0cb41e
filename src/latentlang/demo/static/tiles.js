// One image in the grid or the viewer: its thumbnail, its boxes, the model's prediction and the user's annotations.

import { buildApiUrl } from "./api.js";
import { $, createElement, renderSelect } from "./dom.js";
import {
  acceptsLabel,
  getDisplayedLabel,
  getLabelName,
  labelTiles,
  listLabelOptions,
  listLabels,
  setLabelColor,
  toggleLabel,
} from "./labels.js";

const MAX_CONFIDENCE_PERCENT = 99;

/**
 * @typedef {import("./session.js").Session} Session
 * @typedef {[number, number, number, number]} Box Left, top, right and bottom, as fractions of the image's size.
 * @typedef {import("./labels.js").Annotation} Annotation
 */

/**
 * @typedef {object} Tile
 * @property {string} digest The hash of the image's content.
 * @property {string | null} name The file's display name, or null if the image is not in this workspace.
 * @property {Annotation[]} annotations
 * @property {Box[]} boxes The model's localization boxes.
 * @property {boolean} contradictsDescription Whether it is a positive example of which the description is false.
 * @property {boolean | string | number | null} label The predicted label or class.
 * @property {number | null} score The predicted probability.
 * @property {string | null} reason Why the model abstains.
 */

/**
 * Build the URL of a tile's thumbnail.
 * @param {Session} session
 * @param {Tile} tile
 * @param {boolean} [large] Whether to request the viewer's size.
 * @returns {string}
 */
export function buildThumbnailUrl(session, tile, large) {
  return buildApiUrl(session.viewRoute.workspace, `thumbnails/${tile.digest}`, { large });
}

/**
 * Get a tile's name, or a placeholder if its image is not in this workspace.
 * @param {Tile} tile
 * @returns {string}
 */
export function getDisplayName(tile) {
  return tile.name ?? "An image from elsewhere";
}

/**
 * Identify a tile. Identical files share a digest, and uploads can share a name.
 * @param {Tile} tile
 * @returns {string}
 */
export function getTileId(tile) {
  return `${tile.digest}/${tile.name ?? ""}`;
}

/**
 * Bind the label buttons and the class selector of a tile or of the viewer.
 * @param {HTMLElement} container
 * @param {Session} session
 * @param {() => Tile} getTile
 * @param {(label: import("./labels.js").Label) => boolean} [labelBox] Returns whether it gave the label to a box.
 */
export function bindLabelControls(container, session, getTile, labelBox = () => false) {
  const select = $(".label-class", container);
  const pressButton = (label) => label === undefined || labelBox(label) || toggleLabel(session, getTile(), label);
  $(".label-positive", container).onclick = () => pressButton(true);
  $(".label-negative", container).onclick = () => pressButton(false);
  $(".label-confirm", container).onclick = () => pressButton(getDisplayedLabel(session, getTile()));
  select.onchange = () => {
    const label = listLabels(session)[select.value];
    if (!labelBox(label)) labelTiles(session, [getTile()], () => label);
  };
}

/** Return the caption's text and its CSS classes. */
function formatPrediction({ view }, tile, annotations) {
  const { hasClasses } = view.concept;
  const suspects = view.quality?.suspects ?? {};
  if (annotations.length) {
    if (tile.contradictsDescription) return ["Sentence is false", "contradiction"];
    if (tile.digest in suspects) return [`Model: ${getLabelName(suspects[tile.digest])}`, "contradiction"];
    const hasOnlyBoxes = annotations.every((annotation) => annotation.box);
    if (hasClasses) return [hasOnlyBoxes ? "You labelled a part" : "Your label", "annotated match"];
    if (annotations.some((annotation) => annotation.fits)) return ["You said yes", "annotated match"];
    return [hasOnlyBoxes ? "You said no to a part" : "You said no", "annotated"];
  }
  if (tile.reason) return ["Cannot tell", ""];
  // While an annotation's removal is pending, the score still reflects that annotation.
  if (tile.score === null || tile.annotations.length) return ["", ""];
  const probability = tile.label === false ? 1 - tile.score : tile.score;
  const confidence = `${Math.min(MAX_CONFIDENCE_PERCENT, Math.round(100 * probability))}% sure`;
  if (hasClasses) return [confidence, ""];
  return tile.label ? [`Fits, ${confidence}`, "match"] : [`Does not fit, ${confidence}`, ""];
}

/**
 * Create the overlay for a box.
 * @param {Box} box
 * @param {"predicted" | "positive" | "negative" | "draft"} className
 * @returns {HTMLElement}
 */
export function createBoxElement([left, top, right, bottom], className) {
  const element = createElement("i", { className: `box ${className}` });
  element.style.inset = [top, 1 - right, 1 - bottom, left].map((fraction) => `${100 * fraction}%`).join(" ");
  return element;
}

/**
 * Load an image into a container's <img>, and give its frame the same aspect ratio.
 * @param {HTMLElement} container
 * @param {string} url
 */
export function renderImage(container, url) {
  const image = $("img", container);
  if (image.getAttribute("src") === url) return;
  image.style.opacity = 0; // Otherwise the previous image would stay visible under the new name while this one loads.
  image.onload = image.onerror = () => {
    image.style.opacity = 1;
    image.alt = image.naturalWidth ? "" : "This image cannot be shown";
    image.parentElement.style.setProperty("--aspect-ratio", image.naturalWidth / image.naturalHeight || 1);
  };
  image.src = url;
}

/**
 * Render a tile's caption, boxes and label buttons.
 * @param {HTMLElement} container
 * @param {Session} session
 * @param {Tile} tile
 * @param {Annotation[]} annotations The result of `getAnnotations`.
 */
export function renderPrediction(container, session, tile, annotations) {
  const [text, classNames] = formatPrediction(session, tile, annotations);
  const caption = $(".prediction", container);
  caption.textContent = text;
  caption.className = `prediction ${classNames}`;
  caption.title = tile.reason ?? text;

  const boxAnnotations = annotations.filter((annotation) => annotation.box);
  container.querySelectorAll(".box:not(.draft)").forEach((element) => element.remove());
  $(".frame", container).append(
    ...tile.boxes.map((box) => createBoxElement(box, "predicted")),
    ...boxAnnotations.map(({ box, fits }, index) =>
      Object.assign(createBoxElement(box, fits ? "positive" : "negative"), { textContent: index + 1 }),
    ),
  );

  const name = getDisplayName(tile);
  const imageAnnotation = annotations.find((annotation) => !annotation.box);
  for (const [selector, isPositive] of [[".label-positive", true], [".label-negative", false]]) {
    const button = $(selector, container);
    button.ariaPressed = imageAnnotation?.fits === isPositive;
    button.ariaLabel = `${getLabelName(isPositive)}: ${name}`;
  }
  $(".label-negative", container).hidden = !acceptsLabel(session, false);
  if (!session.view.concept.hasClasses) return;

  const label = getDisplayedLabel(session, tile, annotations);
  const select = $(".label-class", container);
  renderSelect(select, listLabelOptions(session), String(listLabels(session).indexOf(label)));
  setLabelColor(select, session, label ?? null);
  select.ariaLabel = `Class of ${name}`;
  select.title = label === undefined ? "" : getLabelName(label);
  Object.assign($(".label-confirm", container), { ariaLabel: `Confirm ${name}`, ariaPressed: Boolean(imageAnnotation) });
}

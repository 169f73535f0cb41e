// The full-screen image viewer, in which a box can be drawn with the pointer or the keyboard.

import { buildApiUrl, sendRequest } from "./api.js";
import { $, createElement, setText, showNotification, showPrompt } from "./dom.js";
import {
  applyLabelKey,
  createAnnotation,
  findLabelForKey,
  getAnnotationLabel,
  getAnnotations,
  getLabelName,
  listLabels,
  setAnnotations,
} from "./labels.js";
import {
  bindLabelControls,
  buildThumbnailUrl,
  createBoxElement,
  getDisplayName,
  getTileId,
  renderImage,
  renderPrediction,
} from "./tiles.js";

// All lengths are fractions of the image's width or height.
const MIN_BOX_SIDE = 0.02;
const KEYBOARD_STEP = 0.05;
const DEFAULT_BOX = [0.25, 0.25, 0.75, 0.75];
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

function clamp(value, min = 0, max = 1) {
  return Math.min(Math.max(value, min), max);
}

function resizeBox([left, top, right, bottom], [directionX, directionY]) {
  const newRight = clamp(right + directionX * KEYBOARD_STEP, left + KEYBOARD_STEP);
  const newBottom = clamp(bottom + directionY * KEYBOARD_STEP, top + KEYBOARD_STEP);
  return [left, top, newRight, newBottom];
}

function moveBox([left, top, right, bottom], [directionX, directionY]) {
  const deltaX = clamp(directionX * KEYBOARD_STEP, -left, 1 - right);
  const deltaY = clamp(directionY * KEYBOARD_STEP, -top, 1 - bottom);
  return [left + deltaX, top + deltaY, right + deltaX, bottom + deltaY];
}

/** Return the box with these opposite corners, or null if a side is shorter than `MIN_BOX_SIDE`. */
function createBox([startX, startY], [endX, endY]) {
  if (Math.min(Math.abs(endX - startX), Math.abs(endY - startY)) < MIN_BOX_SIDE) return null;
  return [Math.min(startX, endX), Math.min(startY, endY), Math.max(startX, endX), Math.max(startY, endY)];
}

/**
 * Bind the viewer's event handlers.
 * @param {import("./session.js").Session} session
 * @returns {() => void} The render function, which opens or closes the viewer according to `session.route.image`.
 */
export function mountViewer(session) {
  const dialog = $("#viewer");
  const frame = $(".frame", dialog);
  let tileIndex = -1;
  let renderedBoxesKey;
  let draftBox = null; // A box that has been drawn but not yet labeled.

  const getTile = () => session.view.tiles[tileIndex];
  const canDrawBox = () => session.view.capabilities.boxes && !session.view.validation && Boolean(getTile().name);

  function formatHint(tile) {
    if (draftBox) return "Give this part a label. Arrows move the box, Shift resizes it, and B drops it.";
    const boxLegend = session.view.capabilities.localization
      ? "Orange is the thing named first, and green the second."
      : "The yellow box is where the model looked.";
    const sentences = [
      tile.reason && `${tile.reason}.`,
      tile.boxes.length && boxLegend,
      canDrawBox() && "Drag a box, or press B, to label a part.",
    ];
    return sentences.filter(Boolean).join(" ");
  }

  function setDraftBox(box) {
    draftBox = box;
    $(".draft", frame)?.remove();
    if (box) frame.append(createBoxElement(box, "draft"));
    setText("#viewer-hint", formatHint(getTile()));
  }

  /** Return false if there is no draft box. The image's other annotations are kept. */
  function labelDraftBox(label) {
    if (!draftBox) return false;
    const tile = getTile();
    setAnnotations(session, [[tile, [...getAnnotations(session, tile), createAnnotation(label, draftBox)]]]);
    setDraftBox(null);
    return true;
  }

  /** Return whether the key was handled. */
  function handleLabelKey(event) {
    if (draftBox) {
      const aliases = { y: session.view.concept.hasClasses ? undefined : true, n: listLabels(session).at(-1) };
      const key = event.key.toLowerCase();
      const label = Object.hasOwn(aliases, key) ? aliases[key] : findLabelForKey(session, event);
      return label !== undefined && labelDraftBox(label);
    }
    const outcome = applyLabelKey(session, [getTile()], event);
    if (outcome === "advance") showAdjacentTile(1);
    return Boolean(outcome);
  }

  /** Return the route of the previous or next image, which may be on another page, or null at either end. */
  function findAdjacentRoute(offset) {
    const { tiles, listing } = session.view;
    if (tiles[tileIndex + offset]) return { image: getTileId(tiles[tileIndex + offset]) };
    const page = listing.page + offset;
    return page >= 1 && page <= listing.pageCount ? { page, image: offset > 0 ? "first" : "last" } : null;
  }

  function showAdjacentTile(offset) {
    const route = findAdjacentRoute(offset);
    if (!route || session.isLoadingTiles) return;
    setDraftBox(null);
    session.navigate(route, { replace: true });
  }

  function findTileIndex(tiles, image) {
    if (image === "first") return 0;
    return image === "last" ? tiles.length - 1 : tiles.findIndex((tile) => getTileId(tile) === image);
  }

  function renderBoxButtons(tile, annotations) {
    const key = JSON.stringify([tile.digest, annotations]);
    if (key === renderedBoxesKey) return;
    renderedBoxesKey = key;
    const buttons = annotations.filter(({ box }) => box).map((annotation, index) => {
      const textContent = `Remove box ${index + 1} (${getLabelName(getAnnotationLabel(session, annotation))})`;
      const onclick = () => {
        $("#viewer-close").focus(); // This button is about to be removed, and the dialog must keep the focus.
        setAnnotations(session, [[tile, annotations.filter((other) => other !== annotation)]]);
      };
      return createElement("button", { textContent, onclick });
    });
    $("#viewer-boxes").replaceChildren(...buttons);
  }

  function getPointerPosition({ clientX, clientY }) {
    const { left, top, width, height } = frame.getBoundingClientRect();
    return [clamp((clientX - left) / width), clamp((clientY - top) / height)];
  }

  async function removeUpload() {
    const url = buildApiUrl(session.viewRoute.workspace, `images/${getTile().digest}`);
    const message = `Delete “${getDisplayName(getTile())}” from the uploads? This cannot be undone. `
      + "The file that you chose is not changed.";
    if ((await showPrompt(message, "Delete")) === null) return;
    await sendRequest("DELETE", url).catch((error) => showNotification(error.message));
    dialog.close();
  }

  frame.onpointerdown = (downEvent) => {
    if (!canDrawBox() || downEvent.button !== 0) return;
    const startPosition = getPointerPosition(downEvent);
    setDraftBox(null);
    frame.setPointerCapture(downEvent.pointerId);
    frame.onpointermove = (moveEvent) => setDraftBox(createBox(startPosition, getPointerPosition(moveEvent)));
  };
  frame.onlostpointercapture = () => {
    frame.onpointermove = null;
  };

  dialog.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("select")) return;
    const key = event.key.toLowerCase();
    const direction = ARROW_DIRECTIONS[event.key];
    const transformBox = event.shiftKey ? resizeBox : moveBox;
    if (direction && draftBox) setDraftBox(transformBox(draftBox, direction));
    else if (direction?.[0]) showAdjacentTile(direction[0]);
    else if (key === "b" && canDrawBox()) setDraftBox(draftBox ? null : DEFAULT_BOX);
    else if (event.repeat || session.isLoadingTiles || !handleLabelKey(event)) return;
    event.preventDefault();
  };
  dialog.onclose = () => {
    $("#grid").children[tileIndex]?.querySelector(".image-container").focus();
    if (!dialog.open && session.route.image) session.navigate({ image: null }, { replace: true });
  };
  bindLabelControls(dialog, session, getTile, labelDraftBox);
  dialog.onchange = () => $("#viewer-next").focus(); // A focused <select> would take the keys.
  $("#viewer-previous").onclick = () => showAdjacentTile(-1);
  $("#viewer-next").onclick = () => showAdjacentTile(1);
  $("#viewer-close").onclick = () => dialog.close();
  $("#viewer-remove").onclick = removeUpload;

  return () => {
    const { view, viewRoute } = session;
    const { image } = session.route;
    if (image && dialog.open && session.isLoadingTiles && !session.isLoadingConcept) return; // the next page
    if (image) tileIndex = findTileIndex(view.tiles, image);
    const tile = getTile();
    if (!image || !tile || session.isLoadingConcept) {
      dialog.close();
      return;
    }
    const annotations = getAnnotations(session, tile);
    setText("#viewer-name", getDisplayName(tile));
    renderImage(dialog, buildThumbnailUrl(session, tile, true));
    renderPrediction(dialog, session, tile, annotations);
    renderBoxButtons(tile, annotations);
    $("#viewer-previous").ariaDisabled = !findAdjacentRoute(-1);
    $("#viewer-next").ariaDisabled = !findAdjacentRoute(1);
    setDraftBox(dialog.open ? draftBox : null);
    dialog.classList.toggle("drawable", canDrawBox());
    $("#viewer-remove").hidden = !view.capabilities.uploads || viewRoute.listing === "annotated";
    if (!dialog.open) dialog.showModal();
  };
}

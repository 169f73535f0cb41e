// A concept's labels, with their names, keys and colors, and the edits that give them to images.

const NO_CLASS_NAME = "None of these";
const NUMBER_KEYS = "1234567890";
const LABEL_COLORS = "#15733a #2454c5 #b85c00 #8a3fc7 #c22f4d #0b7f8c #7a6a00 #c2359b #7a4a32 #3d5a80".split(" ");
const NEGATIVE_COLOR = "#737a86";

/**
 * @typedef {import("./session.js").Session} Session
 * @typedef {import("./tiles.js").Tile} Tile
 * @typedef {boolean | string | number | null} Label True or false for a binary concept, or else a class name or null.
 * @typedef {{fits: boolean, box?: import("./tiles.js").Box | null, label?: Label}} Annotation
 */

/**
 * List the labels of the displayed concept. The negative label is the last.
 * @param {Session} session
 * @returns {Label[]}
 */
export function listLabels({ view }) {
  return view.summary.labels.map(({ value }) => value);
}

/**
 * Test whether a label is a class or a Yes.
 * @param {Label} label
 * @returns {boolean}
 */
export function isPositiveLabel(label) {
  return label !== false && label !== null;
}

/**
 * Test whether the model, or the validation listing, accepts a label.
 * @param {Session} session
 * @param {Label} label
 * @returns {boolean}
 */
export function acceptsLabel({ view }, label) {
  return isPositiveLabel(label) || view.capabilities.negatives || Boolean(view.validation);
}

/**
 * Get the display name of a label.
 * @param {Label} label
 * @returns {string}
 */
export function getLabelName(label) {
  if (typeof label === "boolean") return label ? "Yes" : "No";
  return label === null ? NO_CLASS_NAME : String(label);
}

/**
 * Get the key that gives a label.
 * @param {Session} session
 * @param {Label} label
 * @returns {string} An empty string for a class after the tenth.
 */
export function getLabelKey(session, label) {
  return label === null ? "N" : (NUMBER_KEYS[listLabels(session).indexOf(label)] ?? "");
}

/**
 * Find the label that a key gives.
 * @param {Session} session
 * @param {KeyboardEvent} event
 * @returns {Label | undefined}
 */
export function findLabelForKey(session, event) {
  const key = event.code.match(/^Digit(\d)$/)?.[1] ?? event.key.toUpperCase(); // AZERTY digits need Shift.
  return listLabels(session).find((label) => getLabelKey(session, label) === key);
}

/**
 * Set an element's `--label-color`.
 * @param {HTMLElement} element
 * @param {Session} session
 * @param {Label} label
 */
export function setLabelColor(element, session, label) {
  const color = LABEL_COLORS[listLabels(session).indexOf(label) % LABEL_COLORS.length];
  element.style.setProperty("--label-color", isPositiveLabel(label) ? color : NEGATIVE_COLOR);
}

/**
 * List the options of a <select> of labels. Each value is an index into `listLabels`.
 * @param {Session} session
 * @returns {[string, string][]}
 */
export function listLabelOptions(session) {
  const options = listLabels(session).map((label, index) => [String(index), getLabelName(label)]);
  return acceptsLabel(session, null) ? options : options.slice(0, -1);
}

/**
 * Convert a label to an annotation.
 * @param {Label} label
 * @param {import("./tiles.js").Box} [box]
 * @returns {Annotation}
 */
export function createAnnotation(label, box) {
  return { fits: isPositiveLabel(label), box, label: typeof label === "boolean" ? null : label };
}

/**
 * Convert an annotation to a label.
 * @param {Session} session
 * @param {Annotation} annotation
 * @returns {Label}
 */
export function getAnnotationLabel({ view }, annotation) {
  return view.concept.hasClasses ? (annotation.label ?? null) : annotation.fits;
}

/**
 * Get a tile's annotations with pending changes applied, so that a new one appears immediately.
 * @param {Session} session
 * @param {Tile} tile
 * @param {import("./outbox.js").Change[]} [pendingChanges] Pass this in a loop, to read localStorage only once.
 * @returns {Annotation[]} In the validation listing, the validation label instead.
 */
export function getAnnotations(session, tile, pendingChanges = session.pendingChanges) {
  const { validation } = session.view;
  if (validation) {
    const change = pendingChanges.findLast(({ kind, body }) => kind === "answer" && body.image === tile.digest);
    const label = change ? change.body.fits : validation.labels[tile.digest];
    return label == null ? [] : [{ fits: label }];
  }
  const groups = pendingChanges.flatMap(({ kind, body }) => (kind === "marks" ? body : []));
  return groups.findLast(({ images }) => images.includes(tile.digest))?.marks ?? tile.annotations;
}

/**
 * Replace the annotations of some tiles as one undo step or, in the validation listing, their validation labels.
 * @param {Session} session
 * @param {[Tile, Annotation[]][]} entries
 */
export function setAnnotations(session, entries) {
  const { validation, concept } = session.view;
  if (validation) {
    for (const [tile, annotations] of entries) {
      const label = annotations[0]?.fits ?? null;
      session.submitChange("answer", { version: concept.version, image: tile.digest, fits: label });
    }
  } else if (entries.length) {
    session.submitChange("marks", entries.map(([tile, marks]) => ({ images: [tile.digest], marks })));
  }
}

/**
 * Get the label that a tile displays: the user's, or else the model's.
 * @param {Session} session
 * @param {Tile} tile
 * @param {Annotation[]} [annotations] The result of `getAnnotations`.
 * @returns {Label | undefined} Undefined if there is neither.
 */
export function getDisplayedLabel(session, tile, annotations = getAnnotations(session, tile)) {
  const annotation = annotations.find(({ box }) => !box) ?? annotations.findLast(({ fits }) => fits);
  if (annotation) return getAnnotationLabel(session, annotation);
  return tile.score === null || tile.reason ? undefined : tile.label;
}

/**
 * Set the label of each whole image. Its boxes are kept, except positive ones that contradict a negative label.
 * @param {Session} session
 * @param {Tile[]} tiles
 * @param {(tile: Tile) => Label | undefined} getLabel Undefined removes the label.
 */
export function labelTiles(session, tiles, getLabel) {
  const entries = tiles.flatMap((tile) => {
    const label = getLabel(tile);
    const boxes = getAnnotations(session, tile).filter(({ box }) => box);
    if (label === undefined) return [[tile, boxes]];
    if (!acceptsLabel(session, label)) return [];
    return [[tile, [...boxes.filter(({ fits }) => !fits || isPositiveLabel(label)), createAnnotation(label)]]];
  });
  setAnnotations(session, entries);
}

/**
 * Make the model's label of each tile the user's label.
 * @param {Session} session
 * @param {Tile[]} tiles Those that have no prediction, or that already have a label, are skipped.
 */
export function confirmTiles(session, tiles) {
  const isConfirmable = (tile) =>
    getAnnotations(session, tile).every(({ box }) => box) && getDisplayedLabel(session, tile) !== undefined;
  labelTiles(session, tiles.filter(isConfirmable), (tile) => getDisplayedLabel(session, tile));
}

/**
 * Label a whole image, or remove that label if it already has it.
 * @param {Session} session
 * @param {Tile} tile
 * @param {Label} label
 */
export function toggleLabel(session, tile, label) {
  const annotation = getAnnotations(session, tile).find(({ box }) => !box);
  const hasLabel = annotation && getAnnotationLabel(session, annotation) === label;
  labelTiles(session, [tile], () => (hasLabel ? undefined : label));
}

/**
 * Apply a labeling key: a label's own key, C to confirm, Backspace to remove the label, or Y or N.
 * @param {Session} session
 * @param {Tile[]} tiles
 * @param {KeyboardEvent} event
 * @returns {"advance" | "stay" | null} Whether the focus should move to the next image, or null for any other key.
 */
export function applyLabelKey(session, tiles, event) {
  const key = event.key.toLowerCase();
  const label = findLabelForKey(session, event);
  if (["backspace", "delete"].includes(key)) {
    labelTiles(session, tiles, () => undefined);
    return "stay";
  }
  if (!session.view.concept.hasClasses && ["y", "n"].includes(key)) {
    if (tiles.length === 1) toggleLabel(session, tiles[0], key === "y");
    else labelTiles(session, tiles, () => key === "y");
    return "stay";
  }
  if (label !== undefined) labelTiles(session, tiles, () => label);
  else if (["c", "y"].includes(key)) confirmTiles(session, tiles);
  else return null;
  return "advance";
}

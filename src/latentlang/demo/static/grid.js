// The paginated grid of tiles with its selection, and the row of recent annotations.

import { $, cloneTemplate, formatNumber, renderSelect, setText } from "./dom.js";
import {
  applyLabelKey,
  confirmTiles,
  getAnnotationLabel,
  getAnnotations,
  getLabelName,
  labelTiles,
  listLabelOptions,
  listLabels,
  setLabelColor,
} from "./labels.js";
import {
  bindLabelControls,
  buildThumbnailUrl,
  getDisplayName,
  getTileId,
  renderImage,
  renderPrediction,
} from "./tiles.js";

/**
 * Bind the event handlers of the grid, the selection controls and the pager.
 * @param {import("./session.js").Session} session
 * @returns {() => void} The render function.
 */
export function mountGrid(session) {
  const grid = $("#grid");
  let renderedKey, renderedListing;
  let anchorIndex = 0; // The tile from which Shift extends the selection.

  const getTileIndex = (descendant) => [...grid.children].indexOf(descendant.closest(".tile"));
  const listCheckboxes = () => [...grid.querySelectorAll(".selector input")];
  const focusTile = (index, options) => grid.children[index]?.querySelector(".image-container").focus(options);

  function listSelectedTiles() {
    const checkboxes = listCheckboxes();
    return session.view.tiles.filter((_, index) => checkboxes[index]?.checked);
  }

  function renderSelection() {
    const count = listSelectedTiles().length;
    setText("#select-all", count ? `Clear ${count}` : "Select all");
    $("#select-all").disabled = !grid.children.length;
    $("#confirm-selection").disabled = $("#label-selection").disabled = !count;
    renderSelect($("#label-selection"), [["", "Label as…"], ...listLabelOptions(session)], "");
  }

  function setSelected(startIndex, endIndex, isSelected) {
    if (session.view.validation) return;
    const checkboxes = listCheckboxes().slice(Math.min(startIndex, endIndex), Math.max(startIndex, endIndex) + 1);
    for (const checkbox of checkboxes) checkbox.checked = isSelected;
    renderSelection();
  }

  const setAllSelected = (isSelected) => setSelected(0, grid.children.length, isSelected);
  const toggleAllSelected = () => setAllSelected(!listSelectedTiles().length);

  function selectTile(index, isSelected, extendsRange) {
    setSelected(extendsRange ? anchorIndex : index, index, isSelected);
    anchorIndex = index;
  }

  function applyToSelection(applyLabels) {
    applyLabels(listSelectedTiles());
    setAllSelected(false);
  }

  /** Use a roving tabindex, so that the whole grid is one tab stop. */
  function setTabStop(tileIndex) {
    grid.querySelectorAll(".image-container").forEach((button, index) => {
      button.tabIndex = index === tileIndex ? 0 : -1;
    });
  }

  function createTileElement(tile, index) {
    const figure = cloneTemplate("#tile-template");
    const checkbox = $(".selector input", figure);
    const name = getDisplayName(tile);
    $(".name bdi", figure).textContent = name;
    $(".name", figure).title = name;
    $(".image-container", figure).ariaLabel = `Open ${name}`;
    checkbox.ariaLabel = `Select ${name}`;
    if (tile.name) renderImage(figure, buildThumbnailUrl(session, tile));

    bindLabelControls(figure, session, () => session.view.tiles[index]);
    figure.onchange = () => focusTile(index, { preventScroll: true }); // A focused <select> would take the keys.
    checkbox.onclick = ({ shiftKey }) => selectTile(index, checkbox.checked, shiftKey);
    $(".image-container", figure).onclick = ({ shiftKey, ctrlKey, metaKey, detail }) => {
      const isPointerSelection = detail && (shiftKey || ctrlKey || metaKey || listSelectedTiles().length);
      if (isPointerSelection) selectTile(index, shiftKey || !checkbox.checked, shiftKey);
      else session.navigate({ image: getTileId(tile) });
    };
    return figure;
  }

  function replaceTiles(tiles) {
    const { listing } = session.viewRoute;
    const hadFocus = grid.contains(document.activeElement);
    const startsBatch = listing === "suggested" && !document.activeElement.closest("aside, dialog");
    grid.replaceChildren(...tiles.map(createTileElement));
    anchorIndex = 0;
    setTabStop(0);
    if (hadFocus || startsBatch) focusTile(0, { preventScroll: true });
    const staysInQuality = listing === "quality" && renderedListing === "quality";
    const scrollTarget = $(staysInQuality ? "#instructions" : "#toolbar");
    if (scrollTarget.getBoundingClientRect().top < 0) scrollTarget.scrollIntoView();
  }

  /** Return whether the key was handled. Labeling keys apply to the selection, or else to the focused tile. */
  function handleKey(event) {
    const index = getTileIndex(event.target);
    const key = event.key.toLowerCase();
    const columnCount = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
    const offset = { arrowleft: -1, arrowright: 1, arrowup: -columnCount, arrowdown: columnCount }[key];
    const selectedTiles = listSelectedTiles();
    if (offset && index >= 0) {
      if (event.shiftKey && grid.children[index + offset]) setSelected(index, index + offset, true);
      focusTile(index + offset);
    } else if (event.repeat) return false;
    else if (key === "a") toggleAllSelected();
    else if (key === "escape") setAllSelected(false);
    else if (key === " " && index >= 0) selectTile(index, !listCheckboxes()[index].checked, event.shiftKey);
    else if (selectedTiles.length) {
      if (!applyLabelKey(session, selectedTiles, event)) return false;
      setAllSelected(false);
    } else if (index >= 0) {
      const outcome = applyLabelKey(session, [session.view.tiles[index]], event);
      if (outcome === "advance") focusTile(index + 1);
      return Boolean(outcome);
    } else if (Math.abs(offset) === 1 || applyLabelKey(session, [], event)) {
      $('.image-container[tabindex="0"]', grid)?.focus(); // No tile had the focus, so none is labeled.
    } else return false;
    return true;
  }

  function renderPager({ page, pageCount }) {
    $("#pager").hidden = pageCount === 1;
    $("#previous-page").disabled = page === 1;
    $("#next-page").disabled = page === pageCount;
    if (document.activeElement !== $("#page-number")) Object.assign($("#page-number"), { value: page, max: pageCount });
    setText("#page-count", `of ${formatNumber(pageCount)}`);
  }

  grid.addEventListener("focusin", ({ target }) => setTabStop(getTileIndex(target)));
  document.addEventListener("keydown", (event) => {
    const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
    const isTyping = event.target.closest("dialog, select, input:not([type=checkbox])");
    if (hasModifier || isTyping || session.isLoadingConcept) return;
    if (handleKey(event)) event.preventDefault();
  });

  $("#select-all").onclick = toggleAllSelected;
  $("#confirm-selection").onclick = () => applyToSelection((tiles) => confirmTiles(session, tiles));
  $("#label-selection").onchange = ({ target }) => {
    const label = listLabels(session)[target.value];
    applyToSelection((tiles) => labelTiles(session, tiles, () => label));
  };
  $("#previous-page").onclick = () => session.navigate({ page: session.route.page - 1 });
  $("#next-page").onclick = () => session.navigate({ page: session.route.page + 1 });
  $("#pager").onsubmit = (event) => {
    event.preventDefault();
    session.navigate({ page: $("#page-number").value });
  };

  return () => {
    const { tiles, listing } = session.view;
    const { pendingChanges } = session;
    const key = JSON.stringify([session.viewRoute.workspace, session.view.concept.id, tiles.map(getTileId)]);
    if (key !== renderedKey) replaceTiles(tiles);
    renderedKey = key;
    renderedListing = session.viewRoute.listing;
    tiles.forEach((tile, index) => {
      renderPrediction(grid.children[index], session, tile, getAnnotations(session, tile, pendingChanges));
    });
    grid.ariaBusy = session.isLoadingTiles || session.isSortPending;
    renderPager(listing);
    renderSelection();
  };
}

/**
 * Mount the row of recent annotations. Clicking one removes it.
 * @param {import("./session.js").Session} session
 * @returns {() => void} The render function.
 */
export function mountRecentAnnotations(session) {
  const container = $("#recent-annotations");
  let renderedKey;

  function createAnnotationButton(tile, annotation) {
    const button = cloneTemplate("#annotation-template");
    const label = getAnnotationLabel(session, annotation);
    const region = `${annotation.box ? "a part of " : ""}${getDisplayName(tile)}`;
    const warning = tile.contradictsDescription ? ". The sentence is false of it" : "";
    const marks = tile.annotations.filter((other) => other !== annotation);
    button.title = button.ariaLabel = `Remove the label “${getLabelName(label)}” from ${region}${warning}`;
    button.classList.toggle("negative", !annotation.fits);
    button.classList.toggle("contradiction", tile.contradictsDescription);
    setLabelColor(button, session, label);
    button.onclick = () => session.submitChange("marks", { images: [tile.digest], marks });
    if (tile.name) $("img", button).src = buildThumbnailUrl(session, tile);
    return button;
  }

  return () => {
    const { recentTiles } = session.view;
    const key = JSON.stringify(
      recentTiles.map((tile) => [getTileId(tile), tile.annotations, tile.contradictsDescription, listLabels(session)]),
    );
    if (key === renderedKey) return;
    renderedKey = key;
    const hadFocus = container.contains(document.activeElement);
    const createButtons = (tile) => tile.annotations.map((annotation) => createAnnotationButton(tile, annotation));
    container.replaceChildren(...recentTiles.flatMap(createButtons));
    if (hadFocus) ($("button", container) ?? $("#add-examples")).focus();
  };
}

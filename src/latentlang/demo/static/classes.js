// The list of labels with their counts, and the controls that add, rename, merge and remove classes.

import { $, cloneTemplate, formatCount, formatNumber, renderSelect, setText } from "./dom.js";
import { getLabelKey, getLabelName, listLabelOptions, listLabels, setLabelColor } from "./labels.js";

/**
 * Bind the event handlers of the class controls.
 * @param {import("./session.js").Session} session
 * @returns {() => void} The render function.
 */
export function mountClasses(session) {
  const list = $("#classes ul");
  const input = $("#class-input");
  let renderedKey;

  function submitClassChange(action, body, target) {
    session.submitChange(`classes/${action}`, body, { sort: true, target });
    if (session.route.label) session.navigate({ label: null, predicted: null, page: 1 }); // The indices may shift.
  }

  function openClassDialog(name) {
    const { target } = session;
    const labels = listLabels(session);
    const mergeOptions = listLabelOptions(session).filter(([index]) => ![name, null].includes(labels[index]));
    const nameInput = $("#rename-class input");
    const mergeSelect = $("#merge-class select");
    setText("#class-dialog-title", `Class “${name}”`);
    nameInput.value = name;
    renderSelect(mergeSelect, mergeOptions, mergeOptions[0]?.[0]);
    $("#merge-class").hidden = !mergeOptions.length;
    $("#rename-class").onsubmit = () => submitClassChange("rename", { name, target: nameInput.value }, target);
    $("#merge-class").onsubmit = () => submitClassChange("merge", { name, target: labels[mergeSelect.value] }, target);
    $("#remove-class").onsubmit = () => submitClassChange("remove", { name }, target);
    $("#class-dialog").showModal();
    nameInput.select();
  }

  function toggleFilter(index) {
    const listing = session.route.listing === "annotated" ? "annotated" : "all";
    const isSelected = session.route.listing === listing && session.route.label === String(index);
    session.navigate({ listing, label: isSelected ? null : index, predicted: null, page: 1 });
    $("main").scrollIntoView();
  }

  function createRow(label, index) {
    const row = cloneTemplate("#class-template");
    const editButton = $(".class-edit", row);
    setLabelColor(row, session, label);
    $("kbd", row).textContent = getLabelKey(session, label);
    $(".class-name", row).textContent = $(".class-name", row).title = getLabelName(label);
    $(".class-filter", row).onclick = () => toggleFilter(index);
    editButton.ariaLabel = editButton.title = `Rename, merge or remove ${getLabelName(label)}`;
    editButton.disabled = !session.view.concept.hasClasses || label === null;
    editButton.onclick = () => openClassDialog(label);
    return row;
  }

  function renderCounts(row, { value, imageCount, labelCount }, isSelected) {
    const button = $(".class-filter", row);
    $(".label-count", row).textContent = formatNumber(labelCount);
    $(".image-count", row).textContent = formatNumber(imageCount);
    const counts = `${formatCount(imageCount, "image")}, ${formatCount(labelCount, "label")}`;
    button.ariaLabel = `${getLabelName(value)}: ${counts}`;
    button.ariaPressed = isSelected;
  }

  $("#class-form").onsubmit = (event) => {
    event.preventDefault();
    const names = input.value.split(",").map((name) => name.trim()).filter(Boolean);
    setText("#class-error", names.length ? "" : "Type one or more names, separated by commas.");
    if (names.length) submitClassChange("add", { names }, session.target);
  };
  session.addEventListener("applied", ({ detail }) => {
    if (detail.kind !== "classes/add") return;
    input.value = "";
    input.blur(); // Otherwise the number keys would type into it.
    $("#toolbar").scrollIntoView(); // On a phone, the results are below the form.
  });

  return () => {
    const { concept, summary, capabilities, listing } = session.view;
    const labels = listLabels(session);
    const key = JSON.stringify([concept.id, labels]);
    if (key !== renderedKey) {
      list.replaceChildren(...labels.map(createRow));
      setText("#class-error", "");
    }
    renderedKey = key;
    const selectedIndex = session.viewRoute.listing === "quality" ? null : listing.label;
    summary.labels.forEach((counts, index) => renderCounts(list.children[index], counts, index === selectedIndex));
    $("#classes").hidden = !concept.isSearchable;
    $("#class-form").hidden = !capabilities.classes || (concept.isSearchable && !concept.hasClasses);
    $("#class-form button").classList.toggle("primary", !concept.hasClasses);
    input.placeholder = concept.hasClasses ? "another class" : "forest, river, road";
  };
}

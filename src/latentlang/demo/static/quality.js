// The learning curve and the confusion matrix.

import { buildApiUrl, sendRequest } from "./api.js";
import { $, createElement, formatCount, formatNumber, formatPercent, setText } from "./dom.js";
import { getLabelName, listLabels } from "./labels.js";

const PLOT_AREA = { left: 40, right: 380, top: 20, bottom: 184 }; // in the units of the SVG's viewBox
const ACCURACY_TICKS = [0, 0.25, 0.5, 0.75, 1];
const MIN_CELL_PERCENT = 14;
const MAX_CELL_PERCENT = 50;
const CURVE_NOTE = "Estimated by cross-validation, allowing for your labels being harder than the other images. "
  + "Stop when the curve is flat and a new batch needs few corrections.";

function createSvgElement(tagName, attributes, text = "") {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tagName);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return element;
}

function drawLearningCurve(points) {
  const { left, right, top, bottom } = PLOT_AREA;
  const getX = (labelCount) => left + ((right - left) * labelCount) / points.at(-1).labelCount;
  const getY = (accuracy) => bottom - (bottom - top) * accuracy;
  const gridElements = ACCURACY_TICKS.flatMap((tick) => [
    createSvgElement("line", { x1: left, x2: right, y1: getY(tick), y2: getY(tick) }),
    createSvgElement("text", { x: left - 6, y: getY(tick) + 4, "text-anchor": "end" }, formatPercent(tick)),
  ]);
  const pointElements = points.flatMap(({ labelCount, accuracy }) => {
    const [x, y] = [getX(labelCount), getY(accuracy)];
    return [
      createSvgElement("circle", { cx: x, cy: y, r: 4 }),
      createSvgElement("text", { x, y: y - 9, "text-anchor": "middle", class: "value" }, formatPercent(accuracy)),
      createSvgElement("text", { x, y: bottom + 16, "text-anchor": "middle" }, formatNumber(labelCount)),
    ];
  });
  const coordinates = points.map(({ labelCount, accuracy }) => [getX(labelCount), getY(accuracy)]).join(" ");
  const curve = createSvgElement("polyline", { points: coordinates });
  const title = createSvgElement("text", { x: (left + right) / 2, y: bottom + 32, "text-anchor": "middle" }, "labels");
  const svg = $("#learning-curve");
  svg.replaceChildren(...gridElements, curve, ...pointElements, title);
  const readings = points.map((point) => `${formatPercent(point.accuracy)} with ${point.labelCount} labels`);
  svg.ariaLabel = `Learning curve: ${readings.join(", ") || "no points"}`;
}

/**
 * Mount the quality panel.
 * @param {import("./session.js").Session} session
 * @returns {() => void} The render function.
 */
export function mountQuality(session) {
  const table = $("#confusion-matrix");
  let renderedMatrixKey, curveKey, curveConceptId;
  let isFetchingCurve = false;

  /** The curve takes several fits, so it is fetched apart from the view, one request at a time. */
  async function updateLearningCurve() {
    const { view, viewRoute, pendingChanges } = session;
    const key = JSON.stringify([viewRoute.workspace, view.concept.id, view.concept.version, view.library.size]);
    $("#learning-curve").ariaBusy = key !== curveKey;
    if (key === curveKey || isFetchingCurve || pendingChanges.length || view.library.state !== "ready") return;
    if (view.concept.id !== curveConceptId) drawLearningCurve([]);
    curveConceptId = view.concept.id;
    isFetchingCurve = true;
    setText("#learning-curve-note", "Cross-validating…");
    try {
      const url = buildApiUrl(viewRoute.workspace, "learning-curve", { concept_id: view.concept.id });
      const points = await sendRequest("GET", url);
      drawLearningCurve(points);
      const requirement = view.concept.hasClasses ? "two labels in each class" : "eight labels, with two of each kind";
      setText("#learning-curve-note", points.length ? CURVE_NOTE : `Measuring accuracy takes ${requirement}.`);
    } catch (error) {
      setText("#learning-curve-note", error.message);
    }
    curveKey = key;
    isFetchingCurve = false;
    session.emitChanged();
  }

  function createCell(labels, counts, row, column) {
    const count = counts[column];
    const share = MIN_CELL_PERCENT + ((MAX_CELL_PERCENT - MIN_CELL_PERCENT) * count) / Math.max(...counts);
    const name = `${formatCount(count, "image")} labelled ${getLabelName(labels[row])}, `
      + `predicted ${getLabelName(labels[column])}`;
    const button = createElement("button", { textContent: count || "", disabled: !count, ariaLabel: name, title: name });
    button.value = `${row} ${column}`;
    button.classList.toggle("diagonal", row === column);
    button.style.setProperty("--cell-share", `${count ? share : 0}%`);
    button.onclick = () => {
      const cell = button.ariaPressed === "true" ? { label: null, predicted: null } : { label: row, predicted: column };
      session.navigate({ ...cell, page: 1 });
      $("#instructions").scrollIntoView({ block: "center" });
    };
    return createElement("td", {}, [button]);
  }

  function createHeader(label, scope) {
    const name = getLabelName(label);
    return createElement("th", { scope, title: name }, [createElement("span", { textContent: name })]);
  }

  function renderConfusionMatrix(matrix) {
    const labels = listLabels(session);
    const key = JSON.stringify([labels, matrix]);
    if (key !== renderedMatrixKey) {
      const indices = [...labels.keys()].filter((index) => labels[index] !== null || matrix[index].some(Boolean));
      const headers = indices.map((index) => createHeader(labels[index], "col"));
      const rows = indices.map((row) => {
        const cells = indices.map((column) => createCell(labels, matrix[row], row, column));
        return createElement("tr", {}, [createHeader(labels[row], "row"), ...cells]);
      });
      table.replaceChildren(createElement("tr", {}, [createElement("td", {}), ...headers]), ...rows);
    }
    renderedMatrixKey = key;
    const { label, predicted } = session.route;
    for (const button of table.querySelectorAll("button")) button.ariaPressed = button.value === `${label} ${predicted}`;
  }

  return () => {
    const { quality, summary } = session.view;
    $("#quality").hidden = !quality;
    if (!quality) return;
    setText("#quality-note", summary.note ? `${summary.note}.` : "");
    renderConfusionMatrix(quality.confusionMatrix);
    updateLearningCurve();
  };
}

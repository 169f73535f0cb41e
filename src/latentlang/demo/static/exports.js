// The export dialog: downloads, the code that uses them, and keywords.

import {
  $,
  createElement,
  formatCount,
  setText,
  showNotification,
  showProgress,
  showPrompt,
  withErrorNotification,
} from "./dom.js";

export const CONCEPT_SUFFIX = ".safetensors";

const OBJECT_URL_LIFETIME_MILLISECONDS = 60_000;

function renderUsage({ name, install, code }) {
  $("#usage").hidden = !code;
  if (!code) return;
  const imageName = code.match(/"([^"]+\.(?:png|jpg))"/)?.[1];
  const imageStep = imageName ? `, save an image there as ${imageName},` : "";
  setText("#usage-instructions", `Unzip ${name} in your working directory${imageStep} and run:`);
  setText("#usage-install", install);
  setText("#usage-code", code);
  $("#usage").focus();
}

/**
 * Bind the event handlers of the export dialog.
 * @param {import("./session.js").Session} session
 * @returns {(isStale: boolean) => void} The render function. `isStale` disables the dialog's buttons.
 */
export function mountExports(session) {
  let isBusy = false;

  async function sendExportRequest(message, target, method, path, parameters) {
    isBusy = true;
    session.emitChanged();
    try {
      return await showProgress(message, session.sendConceptRequest(target, method, path, parameters));
    } finally {
      isBusy = false;
      session.emitChanged();
    }
  }

  function createDownloadHandler(method, path, getParameters = () => ({})) {
    return withErrorNotification(async () => {
      const { target } = session;
      const message = `Preparing the ${path}…`;
      const { blob, details } = await sendExportRequest(message, target, method, path, getParameters());
      const href = URL.createObjectURL(blob);
      createElement("a", { href, download: details.name ?? target.name + CONCEPT_SUFFIX }).click();
      setTimeout(() => URL.revokeObjectURL(href), OBJECT_URL_LIFETIME_MILLISECONDS);
      renderUsage(details);
    });
  }

  async function updateKeywords(target, method) {
    const result = await sendExportRequest("Updating keywords…", target, method, "keywords");
    const summary = `Changed ${formatCount(result.changed, "keyword file")}. Already up to date: ${result.unchanged}.`;
    showNotification([summary, ...result.problems].join("\n"));
    session.refresh();
  }

  async function writeKeywords() {
    const { target, view, config } = session;
    const keyword = view.concept.hasClasses ? "the name of its class as a keyword" : `the keyword “${target.name}”`;
    const message = `Give each of ${formatCount(view.summary.matchCount, "image")} ${keyword}? `
      + "Keywords that this concept wrote before are removed if they no longer fit, or were renamed. "
      + `This writes .xmp files in “${config.directoryName}”, and changes no image.`;
    if ((await showPrompt(message, "Write keywords")) !== null) await updateKeywords(target, "POST");
  }

  $("#open-export").onclick = () => {
    $("#usage").hidden = true;
    $("#export-dialog").showModal();
  };
  $("#download-concept").onclick = createDownloadHandler("GET", "file");
  $("#download-table").onclick = createDownloadHandler("GET", "table");
  $("#download-dataset").onclick = createDownloadHandler("POST", "dataset", () => ({
    include_predictions: $("#include-predictions").checked,
  }));
  $("#export-model").onclick = createDownloadHandler("POST", "model");
  $("#write-keywords").onclick = withErrorNotification(writeKeywords);
  $("#remove-keywords").onclick = withErrorNotification(async () => updateKeywords(session.target, "DELETE"));

  return (isStale) => {
    const { concept, summary, capabilities } = session.view;
    setText("#export-title", `Export “${concept.name}”`);
    $("#download-concept").disabled = isStale || isBusy || !concept.isSearchable;
    for (const selector of ["#download-table", "#download-dataset", "#export-model", "#write-keywords"]) {
      $(selector).disabled = isStale || isBusy || !summary.scoredCount;
    }
    $("#export-model").hidden = !capabilities.classes; // Only the model for photographs has either capability.
    $("#write-keywords").hidden = !capabilities.keywords;
    $("#remove-keywords").hidden = !capabilities.keywords || !concept.keywords.length;
    $("#remove-keywords").disabled = isBusy;
    setText("#written-keywords", `This concept has written: ${concept.keywords.join(", ")}.`);
  };
}

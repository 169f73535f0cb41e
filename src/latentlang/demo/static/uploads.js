// Uploads of selected or dropped files: examples, images to search and concept files. A failed file blocks no other.

import { buildApiUrl, sendRequest } from "./api.js";
import { createConcept } from "./concepts.js";
import { $, showChoice, showNotification, showProgress, withErrorNotification } from "./dom.js";
import { CONCEPT_SUFFIX } from "./exports.js";
import { createAnnotation, listLabelOptions, listLabels } from "./labels.js";
import { DEFAULT_CONCEPT_NAME } from "./session.js";

/** Open the file picker, and pass the selected files to the async function `onSelect`. */
function selectFiles(onSelect) {
  const input = $("#file-input");
  input.value = "";
  input.multiple = true;
  input.onchange = withErrorNotification(() => onSelect([...input.files]));
  input.click();
}

/**
 * Bind the upload buttons and the drag-and-drop handlers.
 * @param {import("./session.js").Session} session
 */
export function mountUploads(session) {
  const { directoryName, maxUploadBytes } = session.config;
  const userWorkspace = directoryName === null ? "uploads" : "folder";
  const isSampleWorkspace = () => session.route.workspace === "samples";

  /** Call `uploadFile` for each file in turn, and report all failures in one notification. */
  async function uploadFiles(files, uploadFile) {
    const errorMessages = [];
    for (const [index, file] of files.entries()) {
      const message = `Adding ${file.name} (${index + 1} of ${files.length})…`;
      if (file.size > maxUploadBytes) {
        errorMessages.push(`${file.name} was left out: it is over ${maxUploadBytes / 1e6} MB. Add a smaller copy.`);
      } else {
        await showProgress(message, uploadFile(file)).catch((error) => {
          const offlineMessage = `${file.name} was not sent. Add it again, if it is a file and not a folder.`;
          errorMessages.push(error.isOffline ? offlineMessage : error.message);
        });
      }
    }
    if (errorMessages.length) showNotification(errorMessages.join("\n"));
  }

  /** Return the label of new examples: true for a binary concept, or else the user's choice, or undefined. */
  async function chooseExampleLabel(target) {
    const { concept } = session.view;
    if (target.conceptId !== concept.id || !concept.hasClasses) return true;
    const labels = listLabels(session);
    const names = listLabelOptions(session).map(([, name]) => name);
    const index = await showChoice("Which class do these examples belong to?", names);
    return index === null ? undefined : labels[index];
  }

  /** Add examples as one undo step. The user's images are never stored in the sample workspace. */
  async function addExamples(files, displayedTarget) {
    const target = displayedTarget.workspace === "samples"
      ? await createConcept(session, userWorkspace, DEFAULT_CONCEPT_NAME)
      : displayedTarget;
    const label = await chooseExampleLabel(target);
    if (label === undefined) return;
    const images = [];
    await uploadFiles(files, async (file) => {
      images.push(await sendRequest("POST", buildApiUrl(target.workspace, "examples", { name: file.name }), file));
    });
    const marks = [createAnnotation(label)];
    if (images.length) session.submitChange("marks", { images, marks }, { sort: true, target });
  }

  async function addSearchImages(files) {
    const workspace = session.route.workspace === "shapeworld" ? "shapeworld" : "uploads";
    const conceptName = isSampleWorkspace()
      ? (await createConcept(session, workspace, DEFAULT_CONCEPT_NAME)).name
      : session.route.concept;
    const uploadImage = (file) => sendRequest("POST", buildApiUrl(workspace, "images", { name: file.name }), file);
    await uploadFiles(files, uploadImage);
    await sendRequest("POST", buildApiUrl(workspace, "indexing/restart"));
    session.openConcept(workspace, conceptName);
  }

  /** Return the target of the last non-empty file, or undefined if that file was rejected. */
  async function importConcepts(files) {
    const workspace = isSampleWorkspace() && userWorkspace === "folder" ? userWorkspace : session.route.workspace;
    let lastTarget;
    for (const file of files) {
      if (!file.size) {
        showNotification(`${file.name} is empty. Try another copy.`);
        continue;
      }
      const stem = file.name.replace(/\.[^.]*$/, "");
      lastTarget = await createConcept(session, workspace, stem, file).catch(({ message }) => {
        showNotification(`${file.name}: ${message}`);
      });
    }
    return lastTarget;
  }

  /** Import the concept files, and pass the others to `addImages`. Examples go to the imported concept, if any. */
  async function importFiles(files, addImages, displayedTarget) {
    const conceptFiles = files.filter((file) => file.name.endsWith(CONCEPT_SUFFIX));
    const imageFiles = files.filter((file) => !file.name.endsWith(CONCEPT_SUFFIX));
    const importedTarget = await importConcepts(conceptFiles);
    if (imageFiles.length) await addImages(imageFiles, importedTarget ?? displayedTarget);
  }

  $("#add-examples").onclick = () => {
    const { target } = session;
    selectFiles((files) => importFiles(files, addExamples, target));
  };
  $("#add-images").onclick = () => selectFiles((files) => importFiles(files, addSearchImages));
  $("#open-concept").onclick = () => selectFiles(importConcepts);

  document.ondragover = (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.add("dragging");
  };
  document.ondragleave = () => document.body.classList.remove("dragging");
  document.ondrop = withErrorNotification(async (event) => {
    document.body.classList.remove("dragging");
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    const isSearchDrop = session.view.capabilities.uploads && event.target.closest("main");
    await importFiles([...event.dataTransfer.files], isSearchDrop ? addSearchImages : addExamples, session.target);
  });
}

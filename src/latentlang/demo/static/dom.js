// DOM helpers. User input enters the document only as textContent or an attribute value, so it is never parsed as HTML.

const NOTICE_MILLISECONDS = 8000;
const READING_MILLISECONDS_PER_CHARACTER = 60;
const MAX_NOTIFICATION_MILLISECONDS = 30_000;

let changeNoticeTimer;

/**
 * Find the first element that matches a selector.
 * @param {string} selector
 * @param {ParentNode} [root]
 * @returns {HTMLElement | null}
 */
export function $(selector, root = document) {
  return root.querySelector(selector);
}

/**
 * Clone the root element of a <template>.
 * @param {string} selector The template's selector.
 * @returns {HTMLElement}
 */
export function cloneTemplate(selector) {
  return $(selector).content.firstElementChild.cloneNode(true);
}

/**
 * Create an element and assign properties to it.
 * @param {string} tagName
 * @param {Record<string, unknown>} properties
 * @param {Node[]} [children]
 * @returns {HTMLElement}
 */
export function createElement(tagName, properties, children = []) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

/**
 * Format a fraction as a whole percentage.
 * @param {number} fraction
 * @returns {string}
 */
export function formatPercent(fraction) {
  return `${Math.round(100 * fraction)}%`;
}

/**
 * Format a number with thousands separators.
 * @param {number} value
 * @returns {string}
 */
export function formatNumber(value) {
  return value.toLocaleString("en");
}

/**
 * Format a count with its noun, such as "1 image" or "1,200 images".
 * @param {number} count
 * @param {string} noun The singular form.
 * @returns {string}
 */
export function formatCount(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * Set an element's text only if it differs, because a screen reader announces every write to a live region.
 * @param {string} selector
 * @param {string} text
 */
export function setText(selector, text) {
  if ($(selector).textContent !== text) $(selector).textContent = text;
}

/**
 * Set the options and the value of a <select>. Unchanged options are kept, since replacing them closes an open list.
 * @param {HTMLSelectElement} select
 * @param {[string, string][]} options Pairs of value and text.
 * @param {string} selectedValue
 */
export function renderSelect(select, options, selectedValue) {
  const serializedOptions = JSON.stringify(options);
  if (select.dataset.options !== serializedOptions) {
    select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
    select.dataset.options = serializedOptions;
  }
  select.value = selectedValue;
}

/** Move the messages into the open dialog, which would otherwise hide them, or back into the page. */
export function relocateMessages() {
  const host = $("dialog[open] .message-host") ?? $("body > .message-host");
  if (!host.contains($("#messages"))) host.append($("#messages"));
}

/** Replace the current notification, and return the new element. */
function replaceNotification(text) {
  const notification = createElement("div", { className: "row" }, [
    createElement("p", { textContent: text }),
    createElement("button", { textContent: "Dismiss", onclick: () => notification.remove() }),
  ]);
  $("#notifications").replaceChildren(notification);
  return notification;
}

/**
 * Show a notification until it expires or another replaces it. Its text stays in the footer's log.
 * @param {string} text
 */
export function showNotification(text) {
  const notification = replaceNotification(text);
  const timeout = NOTICE_MILLISECONDS + READING_MILLISECONDS_PER_CHARACTER * text.length;
  setTimeout(() => notification.remove(), Math.min(timeout, MAX_NOTIFICATION_MILLISECONDS));
  $("#message-log").hidden = false;
  $("#message-log ul").prepend(createElement("li", { textContent: text }));
}

/**
 * Show a notification until a promise settles.
 * @template T
 * @param {string} text
 * @param {Promise<T>} promise
 * @returns {Promise<T>}
 */
export function showProgress(text, promise) {
  const notification = replaceNotification(text);
  return promise.finally(() => notification.remove());
}

/**
 * Show what the last change did, in the status line, until it expires.
 * @param {string} text
 */
export function showChangeNotice(text) {
  for (const element of document.querySelectorAll(".change-notice")) element.textContent = element.title = text;
  clearTimeout(changeNoticeTimer);
  if (text) changeNoticeTimer = setTimeout(showChangeNotice, NOTICE_MILLISECONDS, "");
}

/**
 * Wrap an async event handler so that its errors are shown as notifications.
 * @param {(...args: any[]) => Promise<unknown>} handler
 * @returns {(...args: any[]) => Promise<unknown>}
 */
export function withErrorNotification(handler) {
  return (...args) => handler(...args).catch((error) => showNotification(error.message));
}

/**
 * Show a modal dialog with a button for each choice.
 * @param {string} message
 * @param {string[]} choices The first has the focus.
 * @returns {Promise<number | null>} The index of the choice, or null if the user cancels.
 */
export function showChoice(message, choices) {
  const dialog = $("#choice");
  const buttons = choices.map((text, index) => createElement("button", { textContent: text, value: index }));
  $("p", dialog).textContent = message;
  $(".row", dialog).replaceChildren(...buttons, createElement("button", { textContent: "Cancel", value: "" }));
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue ? Number(dialog.returnValue) : null);
  });
}

/**
 * Show a modal dialog that asks for confirmation, and optionally for a name.
 * @param {string} message
 * @param {string} confirmLabel The text of the confirming button.
 * @param {string} [initialValue] The initial value of the text field. Without it, the field is hidden.
 * @returns {Promise<string | null>} The trimmed value of the field, or null if the user cancels.
 */
export function showPrompt(message, confirmLabel, initialValue) {
  const dialog = $("#prompt");
  const input = $("input", dialog);
  input.value = initialValue ?? "";
  input.hidden = !initialValue;
  input.required = Boolean(initialValue);
  $("p", dialog).textContent = message;
  $("[value=confirm]", dialog).textContent = confirmLabel;
  dialog.returnValue = "";
  dialog.showModal();
  if (initialValue) input.select();
  else $("[formnovalidate]", dialog).focus();
  return new Promise((resolve) => {
    dialog.onclose = () => resolve(dialog.returnValue === "confirm" ? input.value.trim() : null);
  });
}

// HTTP client for the server's API.

const NO_CONNECTION_MESSAGE = "There is no connection. Check that latentlang demo is still running.";
const UNEXPECTED_ERROR_MESSAGE = "That failed. Try again. If it goes on, the terminal that runs latentlang says why.";
const TOKEN_EXPIRED_MESSAGE = "This tab's token has expired. Open the address that latentlang demo printed.";

const NETWORK_ERROR = 0;
const UNAUTHORIZED = 401;
const SERVICE_UNAVAILABLE = 503;
const INSUFFICIENT_STORAGE = 507;

/** A failed request. Its message is written for the end user. */
export class RequestError extends Error {
  /**
   * @param {string} message
   * @param {number} [status] The HTTP status code, or 0 if no response arrived.
   */
  constructor(message, status = NETWORK_ERROR) {
    super(message);
    this.isOffline = status === NETWORK_ERROR || status === UNAUTHORIZED; // A restarted server has a new token.
    this.isIndexNotReady = status === SERVICE_UNAVAILABLE;
    this.isStorageError = status === INSUFFICIENT_STORAGE;
  }
}

/**
 * Serialize query parameters, omitting those that are null or undefined.
 * @param {Record<string, unknown>} parameters
 * @returns {string} The query string, without a leading "?".
 */
export function encodeParameters(parameters) {
  const definedEntries = Object.entries(parameters).filter(([, value]) => value != null);
  return new URLSearchParams(definedEntries).toString();
}

/**
 * Build the relative URL of an API endpoint.
 * @param {string} workspace The workspace's name, or "" for a global endpoint.
 * @param {string} path The endpoint's path within the workspace.
 * @param {Record<string, unknown>} [parameters] Query parameters.
 * @returns {string}
 */
export function buildApiUrl(workspace, path, parameters = {}) {
  const fullPath = workspace ? `${workspace}/${path}` : path;
  return `api/${fullPath}?${encodeParameters(parameters)}`;
}

/**
 * Send a request with the header that the server's CSRF check requires.
 * @param {string} method
 * @param {string} url
 * @param {Blob | unknown} [body] A file, or a value to send as JSON.
 * @returns {Promise<any>} The parsed JSON of the response, or `{blob, details}` for a download. `details` is the
 *   content of its `X-Download` header.
 * @throws {RequestError} If the connection fails or the status is not 2xx.
 */
export async function sendRequest(method, url, body) {
  const isFile = body instanceof Blob;
  const headers = { "X-Latentlang": "page", "Content-Type": isFile ? "application/octet-stream" : "application/json" };
  let response, content;
  try {
    response = await fetch(url, { method, headers, body: isFile ? body : JSON.stringify(body) });
    const isJson = response.headers.get("Content-Type") === "application/json";
    content = await (isJson ? response.json() : response.blob());
  } catch {
    throw new RequestError(NO_CONNECTION_MESSAGE);
  }
  if (response.ok && content instanceof Blob) {
    return { blob: content, details: JSON.parse(response.headers.get("X-Download") ?? "{}") };
  }
  if (response.ok) return content;
  if (response.status === UNAUTHORIZED) throw new RequestError(TOKEN_EXPIRED_MESSAGE, UNAUTHORIZED);
  const message = typeof content.detail === "string" ? content.detail : UNEXPECTED_ERROR_MESSAGE;
  throw new RequestError(message, response.status);
}

/**
 * Wait for a fixed time.
 * @param {number} milliseconds
 * @returns {Promise<void>}
 */
export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

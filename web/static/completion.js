// Streams a chat completion from the API through the admin listener.

import { encodeHeaderValue, fetchAdmin } from "./admin.js";

async function readErrorMessage(response) {
  if (!response.headers.get("Content-Type")?.includes("json")) return `The server returned status ${response.status}.`;
  const { error } = await response.json();
  return error.code === "invalid_api_key" ? "The API key is missing or invalid. Enter yours below." : error.message;
}

function throwConnectionError(cause) {
  throw new Error("The connection to the gateway failed.", { cause });
}

// streamChunks yields the stream's chunks, and throws unless the stream ends with [DONE].
// It first calls onRequestId with the response's request id, if there is one.
export async function* streamChunks(request, apiKey, signal, onRequestId) {
  const headers = { "Content-Type": "application/json", "X-Api-Key": encodeHeaderValue(apiKey) };
  const body = JSON.stringify({ ...request, stream: true });
  const response = await fetchAdmin("playground", { method: "POST", headers, signal, body }).catch(throwConnectionError);
  if (response.headers.has("X-Request-Id")) onRequestId(response.headers.get("X-Request-Id"));
  if (!response.ok) throw new Error(await readErrorMessage(response));

  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let [partialLine, isComplete] = ["", false];
  for (let readResult; !(readResult = await reader.read().catch(throwConnectionError)).done; ) {
    const lines = (partialLine + readResult.value).split("\n");
    partialLine = lines.pop();
    for (const dataLine of lines.filter((line) => line.startsWith("data: "))) {
      if ((isComplete = dataLine === "data: [DONE]")) break;
      const chunk = JSON.parse(dataLine.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  if (!isComplete) throw new Error("The stream ended before the response was complete.");
}

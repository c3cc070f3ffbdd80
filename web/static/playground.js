// The chat playground. The conversation and the API key are stored only in this tab's memory.

import { streamChunks } from "./completion.js";
import { $, createElement, setChildren, setText } from "./dom.js";
import { formatCount } from "./format.js";
import { createSearchLink } from "./search.js";

const form = $("#playground");
const chatLog = $("#chat");
const {
  prompt: promptInput, model: modelSelect, limit: maxTokensInput, temperature: temperatureInput, key: apiKeyInput, send: sendButton, clear: clearButton,
} = form.elements;

let messages;
let abortController; // of the request in progress, if any

function resetChat() {
  abortController?.abort();
  messages = [];
  chatLog.replaceChildren(createElement("p.empty", "Messages go through the API like any client's. Send a follow-up to see cache hits."));
}

function formatRelayMetadata({ prefill, decode, blocks_loaded = 0, blocks_bad, failovers }) {
  const route = [prefill, decode].filter(Boolean).join(" → ");
  const parts = [route, `${formatCount(blocks_loaded, "block")} loaded`, blocks_bad && `${blocks_bad} bad`, failovers && formatCount(failovers, "failover")];
  return parts.filter(Boolean).join(", ");
}

// updateWithAutoScroll calls applyUpdate and then scrolls chatLog to the bottom, unless the user has scrolled up.
function updateWithAutoScroll(applyUpdate) {
  const isAtBottom = chatLog.scrollHeight - chatLog.scrollTop - chatLog.clientHeight < 40;
  applyUpdate();
  if (isAtBottom) chatLog.scrollTop = chatLog.scrollHeight;
}

function createTurn(content) {
  const turn = {
    reasoning: createElement("p.reasoning"), text: createElement("p.text"), status: createElement("p.turn-status"), metadata: createElement("small"),
  };
  turn.answer = Object.assign(createElement("div.assistant-message", turn.reasoning, turn.text, turn.status, turn.metadata), { ariaBusy: "true" });
  turn.element = createElement("div.turn", createElement("p.user-message", content), turn.answer);
  return turn;
}

function applyChunk(turn, { choices, kvrelay }, maxTokens) {
  const { delta, finish_reason: finishReason } = choices[0] ?? {};
  turn.reasoning.textContent += delta?.reasoning_content ?? delta?.reasoning ?? ""; // vLLM uses the second name.
  turn.text.textContent += delta?.content ?? "";
  if (finishReason === "length") setText(turn.status, `Cut off at the limit of ${formatCount(maxTokens, "token")}.`);
  if (kvrelay) turn.metadata.prepend(`${formatRelayMetadata(kvrelay)} `);
}

// sendMessage keeps chatLog equal to the history that it sends. A turn that failed, or was stopped
// before any text, is not part of the history: it is marked, and removed with the next message.
async function sendMessage(content, signal) {
  const conversation = messages; // resetChat may replace messages during the request.
  const [userMessage, turn] = [{ role: "user", content }, createTurn(content)];
  chatLog.querySelectorAll(".empty, .discarded").forEach((element) => element.remove());
  chatLog.append(turn.element);
  chatLog.scrollTop = chatLog.scrollHeight;
  let isDiscarded = false;
  try {
    const settings = { model: modelSelect.value, max_tokens: maxTokensInput.valueAsNumber, temperature: temperatureInput.valueAsNumber };
    const request = { ...settings, messages: [...conversation, userMessage] };
    const showRequestId = (id) => turn.metadata.append(createSearchLink(id));
    for await (const chunk of streamChunks(request, apiKeyInput.value, signal, showRequestId)) {
      updateWithAutoScroll(() => applyChunk(turn, chunk, settings.max_tokens));
    }
  } catch (error) {
    isDiscarded = !signal.aborted || !turn.text.textContent;
    turn.status.classList.toggle("error", !signal.aborted);
    updateWithAutoScroll(() => {
      setText(turn.status, signal.aborted ? "Stopped." : error.message);
      if (isDiscarded) turn.metadata.prepend("This turn is not part of the conversation. ");
    });
  }
  turn.answer.ariaBusy = "false";
  turn.element.classList.toggle("discarded", isDiscarded);
  if (!isDiscarded) {
    conversation.push(userMessage, { role: "assistant", content: turn.text.textContent, reasoning_content: turn.reasoning.textContent || undefined });
  } else if (conversation === messages && !promptInput.value.trim()) {
    promptInput.value = content;
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (abortController) return abortController.abort();
  const content = promptInput.value;
  [promptInput.value, abortController, form.noValidate] = ["", new AbortController(), true];
  setText(sendButton, "Stop");
  await sendMessage(content, abortController.signal);
  [abortController, form.noValidate] = [undefined, false];
  setText(sendButton, "Send");
});

promptInput.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!abortController) form.requestSubmit();
});

clearButton.addEventListener("click", resetChat);
resetChat();

export function renderModelOptions(models) {
  setChildren(modelSelect, models.map(({ name }) => new Option(name, name)));
}

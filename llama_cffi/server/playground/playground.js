// Model output is inserted only through `textContent`, so it is never parsed as HTML.

const TOP_LOGPROB_COUNT = 5;
const getElement = (id) => document.getElementById(id);
const tokensBySpan = new WeakMap();
let conversation = [];
let activeRequest = null;

function createElement(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function showStatus(text, isError = false) {
  Object.assign(getElement("status"), { textContent: text, className: isError ? "error" : "" });
}

async function fetchApi(path, options = {}) {
  const apiKey = getElement("key").value;
  const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
  const response = await fetch(path, { ...options, headers });
  if (response.status === 401) getElement("key-field").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* readEvents(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let buffer = "";
  for (let chunk = await reader.read(); !chunk.done; chunk = await reader.read()) {
    const blocks = (buffer + chunk.value).split("\n\n");
    buffer = blocks.pop();
    for (const block of blocks) {
      if (block === "data: [DONE]") return;
      const event = JSON.parse(block.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
  throw new Error("the connection closed before the response ended");
}

// For each mode: the route, its request fields, and the parser of a streamed choice.
const modes = {
  chat: {
    path: "v1/chat/completions",
    buildFields(prompt) {
      const content = getElement("system").value;
      const system = content ? [{ role: "system", content }] : [];
      const messages = [...system, ...conversation, { role: "user", content: prompt }];
      return { messages, logprobs: true, top_logprobs: TOP_LOGPROB_COUNT };
    },
    parseChoice: ({ delta, logprobs }) => ({
      text: delta.content,
      reasoning: delta.reasoning_content,
      tokens: logprobs.content,
    }),
  },
  completion: {
    path: "v1/completions",
    buildFields: (prompt) => ({ prompt, logprobs: TOP_LOGPROB_COUNT }),
    parseChoice: ({ text, logprobs }) => ({
      text,
      tokens: logprobs.tokens.map((token, index) => ({
        token,
        logprob: logprobs.token_logprobs[index],
        top_logprobs: Object.entries(logprobs.top_logprobs[index])
          .map(([token, logprob]) => ({ token, logprob }))
          .sort((a, b) => b.logprob - a.logprob),
      })),
    }),
  },
};

function getSamplingFields() {
  const getValue = (input) => (input.type === "number" ? input.valueAsNumber : input.value);
  const inputs = [...getElement("sampling").elements];
  const entries = inputs.map((input) => [input.name, input.value ? getValue(input) : null]);
  return Object.fromEntries(entries);
}

function addTurn(role, text) {
  const turn = getElement("output").appendChild(createElement("div", "turn", text));
  turn.dataset.role = role;
  return turn;
}

// One span can cover several tokens, as for a multi-byte character. Its colour is their joint
// probability.
function addSpan(turn, className, text, tokens) {
  const output = getElement("output");
  const wasScrolledToEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 40;
  const span = turn.appendChild(createElement("span", className, text));
  const logprob = tokens.reduce((sum, entry) => sum + entry.logprob, 0);
  span.style.setProperty("--probability", Math.exp(logprob));
  tokensBySpan.set(span, tokens);
  if (wasScrolledToEnd) output.scrollTop = output.scrollHeight;
}

async function streamResponse(prompt, signal) {
  const mode = modes[getElement("mode").value];
  const body = JSON.stringify({
    ...getSamplingFields(),
    ...mode.buildFields(prompt),
    model: getElement("model").value,
    stream: true,
    stream_options: { include_usage: true },
  });
  const response = await fetchApi(mode.path, { method: "POST", body, signal });
  const assistantMessage = { role: "assistant", content: "" };
  if (mode === modes.chat) {
    conversation.push({ role: "user", content: prompt }, assistantMessage);
    addTurn("user", prompt);
    getElement("prompt").value = "";
  }
  const turn = mode === modes.chat ? addTurn("assistant") : addTurn("completion", prompt);
  turn.scrollIntoView({ block: "nearest" });
  let pendingTokens = [];
  let finishReason;
  for await (const { choices: [choice], usage } of readEvents(response)) {
    if (usage) {
      const counts = `${usage.prompt_tokens} prompt tokens, ${usage.completion_tokens} generated`;
      showStatus(`${counts}; finish reason: ${finishReason}`);
      continue;
    }
    const { text, reasoning, tokens } = mode.parseChoice(choice);
    pendingTokens.push(...tokens);
    if (reasoning) addSpan(turn, "token reasoning", reasoning, pendingTokens);
    if (text) addSpan(turn, "token", text, pendingTokens);
    if (text || reasoning) pendingTokens = [];
    assistantMessage.content += text ?? "";
    finishReason = choice.finish_reason;
  }
}

async function submitPrompt(event) {
  event.preventDefault();
  if (activeRequest || !getElement("settings").reportValidity()) return;
  setActiveRequest(new AbortController());
  showStatus("Generating…");
  try {
    await streamResponse(getElement("prompt").value, activeRequest.signal);
  } catch (error) {
    if (error.name === "AbortError") showStatus("Stopped.");
    else showStatus(error.message, true);
  }
  setActiveRequest(null);
}

function setActiveRequest(controller) {
  activeRequest = controller;
  getElement("send").hidden = Boolean(activeRequest);
  getElement("stop").hidden = !activeRequest;
}

function clearConversation() {
  activeRequest?.abort();
  conversation = [];
  getElement("output").replaceChildren();
  getElement("system-field").hidden = getElement("mode").value !== "chat";
  showStatus("");
}

function showTopLogprobs({ target }) {
  const table = getElement("top-logprobs");
  const tokens = tokensBySpan.get(target) ?? [];
  table.hidden = !tokens.length;
  table.replaceChildren();
  for (const sampled of tokens.slice(-3)) {
    const isSampled = ({ token, logprob }) =>
      token === sampled.token && logprob === sampled.logprob;
    const candidates = sampled.top_logprobs;
    for (const entry of candidates.some(isSampled) ? candidates : [...candidates, sampled]) {
      const percent = `${(100 * Math.exp(entry.logprob)).toFixed(1)}%`;
      const row = table.appendChild(createElement("tr", isSampled(entry) ? "sampled" : ""));
      row.append(createElement("td", "", JSON.stringify(entry.token)));
      row.append(createElement("td", "", percent));
    }
  }
  const { left, top, bottom } = target.getBoundingClientRect();
  const fitsBelow = bottom + table.offsetHeight + 8 < innerHeight;
  table.style.left = `${Math.max(0, Math.min(left, innerWidth - table.offsetWidth - 8))}px`;
  table.style.top = `${fitsBelow ? bottom + 4 : top - table.offsetHeight - 4}px`;
}

async function loadModelList() {
  try {
    const { data } = await (await fetchApi("v1/models")).json();
    getElement("model").replaceChildren(...data.map(({ id }) => new Option(id, id)));
    showStatus(data.length ? "" : "The server has no models.", !data.length);
  } catch (error) {
    showStatus(error.message, true);
  }
}

getElement("prompt-form").addEventListener("submit", submitPrompt);
getElement("settings").addEventListener("submit", (event) => event.preventDefault());
getElement("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  getElement("prompt-form").requestSubmit();
});
getElement("stop").addEventListener("click", () => activeRequest?.abort());
getElement("clear").addEventListener("click", clearConversation);
getElement("mode").addEventListener("change", clearConversation);
getElement("key").addEventListener("change", loadModelList);
document.addEventListener("pointerover", showTopLogprobs);
clearConversation();
loadModelList();

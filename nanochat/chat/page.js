"use strict";
const $ = (id) => document.getElementById(id);
const SAMPLING = ["temperature", "top_k", "top_p", "max_tokens", "seed"];
let messages = [];
let running = null;

async function api(path, options = {}) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("key").value}` };
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.status === 401) $("settings").open = true;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function describeModel() {
  try {
    const [model] = (await (await api("models")).json()).data;
    $("model").textContent = model.id;
    $("notice").textContent = model.chat ? "" : "This is a base model: it continues text, and has not learnt to chat.";
    for (const name of SAMPLING) $(name).value ||= model.sampling[name] ?? "";
  } catch (error) {
    $("notice").textContent = error.message;
  }
}

function bubble(role, text) {
  const element = Object.assign(document.createElement("div"), { className: role, textContent: text });
  $("log").append(element);
  element.scrollIntoView({ block: "end" });
  return element;
}

async function* choices(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk; !(chunk = await reader.read()).done; ) {
    const events = (rest + chunk.value).split("\n\n");
    rest = events.pop();
    for (const event of events) if (event !== "data: [DONE]") yield JSON.parse(event.slice(6)).choices[0];
  }
}

async function send(content) {
  const chat = messages, asked = { role: "user", content };
  const question = bubble("user", content), answer = bubble("assistant writing", "");
  const given = SAMPLING.filter((name) => $(name).value !== "").map((name) => [name, Number($(name).value)]);
  const body = JSON.stringify({ messages: [...chat, asked], stream: true, ...Object.fromEntries(given) });
  running = new AbortController();
  $("send").textContent = "Stop";
  $("message").value = $("notice").textContent = "";
  try {
    for await (const choice of choices(await api("chat/completions", { method: "POST", body, signal: running.signal }))) {
      const following = $("log").scrollHeight - $("log").scrollTop - $("log").clientHeight < 80;
      answer.textContent += choice.delta.content;
      if (following) answer.scrollIntoView({ block: "end" });
      if (choice.finish_reason === "length") $("notice").textContent = "The reply reached its limit of tokens.";
    }
  } catch (error) {
    if (error.name !== "AbortError") $("notice").textContent = error.message;
  }
  if (answer.textContent) {
    chat.push(asked, { role: "assistant", content: answer.textContent });
  } else if (chat === messages) {  // nothing came, so the question goes back to be sent again
    question.remove();
    answer.remove();
    $("message").value ||= content;
    $("notice").textContent ||= "There was no reply.";
  }
  answer.classList.remove("writing");
  running = null;
  $("send").textContent = "Send";
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (running) running.abort();
  else if ($("message").value.trim()) send($("message").value);
});
$("message").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!running) $("composer").requestSubmit();
});
$("new").addEventListener("click", () => {
  running?.abort();
  messages = [];
  $("log").replaceChildren();
  describeModel();
});
$("key").addEventListener("change", describeModel);
describeModel();

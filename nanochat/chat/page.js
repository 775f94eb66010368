"use strict";
const $ = (id) => document.getElementById(id);
const SAMPLING = ["temperature", "top_k", "top_p", "max_tokens", "seed"];
const POLL_MS = 3000;
const PATIENCE_MS = 10000;
const KEPT = "nanochat-chat-"; // in localStorage, before a conversation's id
const AWAY = "The server is not answering. Start nanochat serve again, and this page will reconnect.";
const SILENT = "The server is not responding. It may be busy or suspended: check its terminal. This page keeps waiting.";
const NEEDS_KEY = "The API key is missing or wrong. Enter the server's NANOCHAT_API_KEY under Settings.";
const FULL = "This conversation is full. Press New chat to start another.";
const LOST = "This reply was cut off, because the connection to the server was lost.";
const LEFT = "This reply was cut off, because the page was reloaded or closed.";
const STOPPED = "You stopped this reply.";

// Each turn has a question, a reply, and a mark that says why the reply is not whole.
let chat = { turns: [] };
let running = null; // the reply that is being written: its turn, elements and controller, and when it last grew
let context = Infinity;

class Refusal extends Error {
  constructor(status, error) {
    super(status === 401 ? NEEDS_KEY : error.message);
    Object.assign(this, { status, code: error.code, field: status === 401 ? "key" : error.param });
  }
}

function storing(write) {
  try {
    write();
  } catch {
    $("problem").textContent ||= "This browser is not storing the conversation. If it is full, delete some under Chats.";
  }
}

// Each tab has its own conversation, and a new tab starts from the latest. The key never outlives its tab.
function save(storages = ["sessionStorage", "localStorage"]) {
  const fields = Object.fromEntries([...SAMPLING, "message"].map((id) => [id, $(id).value]));
  storing(() => {
    sessionStorage.setItem("nanochat-key", $("key").value);
    for (const name of storages) window[name].setItem("nanochat", JSON.stringify({ ...chat, fields }));
  });
}

// Puts the conversation under Chats. If another tab has continued it meanwhile, the two part ways.
function keep() {
  storing(() => {
    const kept = JSON.parse(localStorage.getItem(KEPT + chat.id)), turns = chat.turns.filter((turn) => turn.reply);
    if (!turns.length || JSON.stringify(turns) === JSON.stringify(kept?.turns)) return;
    const time = Date.now(), id = kept && kept.time === chat.time ? chat.id : `${time}-${Math.random()}`;
    localStorage.setItem(KEPT + id, JSON.stringify({ id, time, turns }));
    Object.assign(chat, { id, time });
  });
  save();
}

function restore() {
  const saved = JSON.parse(sessionStorage.getItem("nanochat") ?? localStorage.getItem("nanochat"));
  const { fields, ...conversation } = saved ?? { fields: {}, turns: [] };
  $("key").value = sessionStorage.getItem("nanochat-key") ?? "";
  for (const [id, value] of Object.entries(fields)) $(id).value = value;
  display(conversation);
  if (chat.turns.length && !chat.id) keep(); // an earlier release stored it
  else save(["sessionStorage"]);
}

function display(conversation) {
  chat = conversation;
  $("log").replaceChildren();
  for (const turn of [...chat.turns]) settle(turn, show(turn));
}

function switchTo(conversation) {
  end(STOPPED);
  display(conversation);
  $("problem").textContent = "";
  $("undoable").hidden = true;
  openPanel(null);
  $("message").focus();
  save();
}

function offerUndo(done, undo) {
  $("done").textContent = done;
  $("undoable").hidden = false;
  $("undo").onclick = undo;
}

function listChats() {
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(KEPT));
  const rows = keys.map((key) => JSON.parse(localStorage.getItem(key))).sort((a, b) => b.time - a.time).map((kept) => {
    const row = make("div"), title = kept.turns[0].question.slice(0, 200);
    const open = () => switchTo(kept.id === chat.id ? chat : kept);
    row.append(
      make("button", { textContent: title, ariaCurrent: kept.id === chat.id, onclick: open }),
      make("time", { textContent: new Date(kept.time).toLocaleString([], { dateStyle: "short", timeStyle: "short" }) }),
      make("button", { textContent: "Delete", onclick: () => remove(kept) }),
    );
    return row;
  });
  $("chats").replaceChildren(...rows);
}

function remove(kept) {
  const removed = kept.id === chat.id ? chat : kept;
  if (removed === chat) switchTo({ turns: [] });
  localStorage.removeItem(KEPT + kept.id);
  save(); // the copy that a new tab starts from may be of this one
  openPanel("chats");
  offerUndo("The conversation was deleted.", () => {
    switchTo(removed);
    keep();
  });
}

function openPanel(id) {
  for (const button of document.querySelectorAll("[aria-controls]")) {
    const panel = $(button.getAttribute("aria-controls"));
    panel.hidden = panel.id !== id;
    button.ariaExpanded = !panel.hidden;
  }
  if (id === "chats") storing(listChats);
}

async function api(path, options = {}) {
  if (/[^ -~]/.test($("key").value)) throw new Refusal(401, {}); // it cannot go in a header
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${$("key").value}` };
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (!response.ok) throw new Refusal(response.status, (await response.json()).error);
  return response;
}

// Returns the error, if there was one.
async function describeModel() {
  let status, failure;
  try {
    const [model] = (await (await api("models", { signal: AbortSignal.timeout(PATIENCE_MS) })).json()).data;
    $("model").textContent = model.id;
    context = model.context;
    for (const name of SAMPLING) $(name).placeholder = model.sampling[name] ?? "random";
    status = model.chat ? "" : "This is a base model: it continues text, and has not learnt to chat.";
    if (running && Date.now() - running.heard > PATIENCE_MS) status = SILENT;
  } catch (error) {
    failure = error;
    status = error instanceof Refusal ? error.message : error.name === "TimeoutError" ? SILENT : AWAY;
  }
  if ($("status").textContent !== status) $("status").textContent = status; // a screen reader would repeat it
  return failure;
}

async function watchServer() {
  if (!document.hidden) await describeModel();
  setTimeout(watchServer, POLL_MS);
}

function add(tag, className, textContent) {
  const element = Object.assign(document.createElement(tag), { className, textContent });
  $("log").append(element);
  $("log").scrollTop = $("log").scrollHeight;
  return element;
}

const show = (turn) => [add("div", "user", turn.question), add("div", "assistant writing", turn.reply)];

// A turn that got no reply goes back into the message box, ahead of anything typed since.
function settle(turn, [question, reply]) {
  if (turn.reply) {
    reply.classList.remove("writing");
    if (turn.mark) add("p", "mark", turn.mark);
    return;
  }
  chat.turns.pop();
  question.remove();
  reply.remove();
  $("message").value = [turn.question, $("message").value].filter(Boolean).join("\n");
}

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let read; !(read = await reader.read()).done; ) {
    const events = (rest + read.value).split("\n\n");
    rest = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Error("The stream ended early.");
}

const label = (id) => $(id).labels[0].textContent.trim();

function sampling() {
  const unreadable = SAMPLING.find((name) => $(name).validity.badInput);
  if (unreadable) throw new Refusal(400, { param: unreadable, message: `${unreadable} must be a number.` });
  return Object.fromEntries(SAMPLING.filter((name) => $(name).value).map((name) => [name, Number($(name).value)]));
}

const post = (asked, signal) => api("chat/completions", { method: "POST", body: JSON.stringify(asked), signal });

// Writes the reply as it comes, and returns its mark.
async function receive(reply) {
  const { turn, elements: [, element], controller: { signal } } = reply;
  const messages = chat.turns.flatMap((each) => [
    { role: "user", content: each.question },
    { role: "assistant", content: each.reply },
  ]);
  const asked = { messages: messages.slice(0, -1), stream: true, stream_options: { include_usage: true } };
  let finish, usage;
  for await (const chunk of chunks(await post({ ...asked, ...sampling() }, signal))) {
    if (chunk.error) return chunk.error.code === "server_stopped" ? LOST : chunk.error.message;
    if (chunk.model !== $("model").textContent) await describeModel();
    signal.throwIfAborted();
    reply.heard = Date.now();
    const following = $("log").scrollHeight - $("log").scrollTop - $("log").clientHeight < 80;
    element.textContent = turn.reply += chunk.choices[0]?.delta.content ?? "";
    if (following) $("log").scrollTop = $("log").scrollHeight;
    finish ??= chunk.choices[0]?.finish_reason;
    usage = chunk.usage;
  }
  if (finish !== "length") return "";
  return usage.total_tokens >= context ? FULL : `This reply was cut off at “${label("max_tokens")}” in Settings.`;
}

const overflows = (error) => error.code === "context_length_exceeded" || error.status === 413;

// A new chat helps only if the message fits by itself. The server says so before it reads anything.
async function fitsAlone(content, signal) {
  try {
    await (await post({ messages: [{ role: "user", content }], max_tokens: 1, stream: true }, signal)).body.cancel();
  } catch (error) {
    return !overflows(error);
  }
  return true;
}

async function explain(refusal, { turn, controller }) {
  if (overflows(refusal)) {
    const isFull = chat.turns.length > 1 && (await fitsAlone(turn.question, controller.signal));
    const tooLong = `This message is too long for the model, which reads ${context} tokens. Shorten it.`;
    return isFull ? `${FULL} Your message will stay in the box.` : tooLong;
  }
  if (![...SAMPLING, "key"].includes(refusal.field)) return refusal.message;
  openPanel("settings");
  $(refusal.field).focus();
  if (refusal.field === "key") return "Your message was not sent.";
  const problem = refusal.message.replace(/: Input should be a valid integer.*/, " must be a whole number.");
  return problem.replace(refusal.field, label(refusal.field));
}

async function send() {
  const turn = { question: $("message").value, reply: "", mark: LEFT }; // the mark that a crashed tab leaves behind
  const reply = { turn, elements: show(turn), controller: new AbortController(), heard: Date.now() };
  let mark = LOST, problem = "Your message was not answered. It is back in the box.";
  chat.turns.push(turn);
  setRunning(reply);
  $("message").value = $("problem").textContent = "";
  $("undoable").hidden = true;
  save();
  try {
    mark = await receive(reply);
    if (mark !== LOST) problem = mark || "There was no reply. Send your message again.";
  } catch (error) {
    if (error instanceof Refusal) {
      await describeModel(); // the server may have restarted with another model
      problem = await explain(error, reply);
    }
  }
  if (running !== reply) return; // the user has ended it
  if (!turn.reply) $("problem").textContent = problem;
  end(mark);
  describeModel();
}

function end(mark) {
  if (!running) return;
  const { turn, elements, controller } = running;
  setRunning(null);
  controller.abort();
  settle(Object.assign(turn, { mark }), elements);
  keep();
  if (!$("chats").hidden) openPanel("chats");
  if ($("settings").contains(document.activeElement)) document.activeElement.scrollIntoView({ block: "nearest" });
}

// Stop and Send are two buttons, so that a click which comes too late for one cannot land on the other.
function setRunning(reply) {
  running = reply;
  if (document.activeElement === $("stop")) $("message").focus();
  $("stop").hidden = !reply;
  $("send").ariaDisabled = Boolean(reply);
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  $("message").focus();
  if (!running && $("message").value.trim()) send();
});
$("stop").addEventListener("click", () => {
  end(STOPPED);
  $("message").focus();
});
$("message").addEventListener("keydown", (event) => {
  // A phone's keyboard has no Shift+Enter, so there Enter breaks the line and the button sends.
  const breaksLine = event.shiftKey || (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey);
  if (event.key !== "Enter" || event.isComposing || breaksLine) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("message").addEventListener("pointerdown", () => openPanel(null));
$("new").addEventListener("click", () => {
  const before = chat;
  if (!before.turns.length) return $("message").focus(); // a second click must not take Undo away
  switchTo({ turns: [] });
  offerUndo("The conversation is kept under Chats.", () => switchTo(before));
  describeModel();
});
for (const button of document.querySelectorAll("[aria-controls]")) {
  const id = button.getAttribute("aria-controls");
  button.addEventListener("click", () => openPanel($(id).hidden ? id : null));
}
document.addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  openPanel(null);
  $("message").focus();
});
document.addEventListener("input", () => save());
document.addEventListener("visibilitychange", () => running && keep());
// A browser may drop the connection before it hides the page, and a phone's sends only the second event.
for (const leaving of ["beforeunload", "pagehide"]) addEventListener(leaving, () => end(LEFT));
$("key").addEventListener("change", describeModel);

try {
  restore();
} catch {
  $("problem").textContent = "This browser did not give back the earlier conversation.";
}
describeModel().then((error) => {
  if (error?.field === "key") openPanel("settings");
  setTimeout(watchServer, POLL_MS);
});

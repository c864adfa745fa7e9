// Who is rating, which question is next, and the saving of answers and marks.

const SETTLE_MS = 500;  // For this long, a new picture takes no input that was meant for the last.
const REFRESH_MS = 2000;  // A shared answer may be changed from elsewhere.
let sitting = null;
let steps = [];  // every question of every item, in order
let current = 0;  // the marked step, or steps.length once finished
let sessionStart = 0;  // the first step of the session that the rater has begun
let notice = "";
let queue = Promise.resolve();
let epoch = 0;  // rises whenever the actions in the queue become stale
let settling = null;  // { key, timer } just after an answer has changed the picture; null is any key

async function post(path, body) {
  const options = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(path, options).catch(() => {
    throw new Error("The server does not answer. Once it is running again, try once more.");
  });
  if (response.ok) return response;
  const { detail } = await response.json().catch(() => ({}));
  throw new Error(typeof detail === "string" ? detail : "The server refused that. Check what you typed.");
}

function save(path, item, body, what) {
  return post(path, { rater: sitting.rater, item: item.id, ...body }).catch((error) => {
    throw new Error(`That ${what} was not saved. ${error.message}`);
  });
}

// Quick keys wait their turn. Those behind a failure or a change of picture are dropped, as they
// would answer a question that they were not meant for.
function enqueue(action) {
  const queuedIn = epoch;
  queue = queue.then(async () => {
    if (queuedIn !== epoch) return;
    try {
      await action();
    } catch (error) {
      epoch++;
      Object.assign($("#problem"), { textContent: error.message, hidden: false });
    }
  });
}

function showOnly(id) {
  $("#problem").hidden = true;  // only here: a key that does nothing must not hide a failure
  for (const name of ["welcome", "namesakes", "work", "pause", "done"]) $(`#${name}`).hidden = name !== id;
}

function askName() {
  showOnly("welcome");
  $("#name").focus();
}

async function identify(rater) {
  const namesakes = await (await post("namesakes", { rater })).json();
  if (!namesakes.length) return start(rater);
  showOnly("namesakes");
  $("#same").replaceChildren(...namesakes.map(({ name, answered }) => element("button", {
    onclick: (event) => event.detail > 1 || enqueue(() => start(name)),
  }, `Yes, I am ${name} (${answered} answered so far)`)));
  const twin = namesakes.find((namesake) => namesake.shares_sheet);
  $("#different").onclick = (event) => event.detail > 1 || enqueue(() => {
    if (!twin) return start(rater);
    askName();
    throw new Error(`"${rater}" differs from "${twin.name}" only in capitals or spaces. Add to your name, so that your answers stay apart.`);
  });
}

async function loadSitting(rater) {
  sitting = await (await post("sitting", { rater })).json();
  steps = sitting.items.flatMap((item) => sitting.questions.map((question) => ({ item, question })));
}

async function start(rater) {
  await loadSitting(rater);
  sessionStorage.setItem("rater", rater);
  document.title = $("#title").textContent = sitting.title;
  $("#who").textContent = sitting.rater;
  $("header").hidden = false;
  for (const selector of ["#place", "progress", "#who", "#leave", "nav"]) $(selector).hidden = IS_SHARED;
  $("#marking").hidden = $("button[data-tool=mark]").hidden = !sitting.marking;
  chooseTool(sitting.marking && sitting.items[0].stack.rated === null ? "mark" : "window");
  const { session } = (steps.findLast(isAnswered) ?? steps[0]).item;
  sessionStart = steps.findIndex((step) => step.item.session === session);
  await go(firstUnanswered());
}

async function refreshShared() {
  const before = JSON.stringify(sitting);
  await loadSitting(sitting.rater);
  if (JSON.stringify(sitting) !== before) draw();
}

const isAnswered = ({ item, question }) => Object.hasOwn(item.answers, question.name);
const isShown = (item) => item.id === viewer.item?.id;
const isPaused = () => current < steps.length && steps[current].item.session !== steps[sessionStart].item.session;

function firstUnanswered() {
  const index = steps.findIndex((step) => !isAnswered(step));
  return index < 0 ? steps.length : index;
}

// An earlier session cannot be reached: its answers would be changed with another arm in mind.
async function go(step, message = "") {
  current = IS_SHARED ? 0 : clamp(step, sessionStart, firstUnanswered());
  notice = message;
  const item = isPaused() ? null : steps[current]?.item;
  if (item && isShown(item)) return draw();
  clearViewer();
  draw();
  if (item) await showInViewer(item, sitting.captions);
  epoch++;
  draw();
}

function settle(key) {
  clearTimeout(settling?.timer);
  const timer = setTimeout(() => { settling = null; enableAnswers(); }, SETTLE_MS);
  settling = { key, timer };
  enableAnswers();
}

function enableAnswers() {
  $("#questions").disabled = !viewer.item || settling !== null;
  $("#proceed").disabled = settling !== null;
}

// After any answer, a correction too, the next keys go to the first question that has none.
async function answer(step, choice) {
  const { item, question } = steps[step], isCorrection = isAnswered(steps[step]);
  if (!isShown(item)) return go(current);
  await save("answer", item, { question: question.name, value: choice.value }, "answer");
  if (IS_SHARED) return refreshShared();
  item.answers[question.name] = choice.value;
  await go(firstUnanswered(), isCorrection ? "Your correction is saved. This is where you had got to." : "");
  if (!isShown(item)) settle(isCorrection ? null : choice.key);
}

function toggleMark(item, mark) {
  enqueue(async () => {
    const others = item.marks.filter((other) => other !== mark);
    const marks = others.length < item.marks.length ? others : [...others, mark];
    await save("marks", item, { marks }, "mark");
    item.marks = marks;
    draw();
    paint();
  });
}

function draw() {
  const finished = current === steps.length;
  showOnly(finished ? "done" : isPaused() ? "pause" : "work");
  const count = sitting.questions.length, index = Math.floor(current / count);
  $("#place").textContent = $("#work").hidden ? "" : `${index + 1} of ${sitting.items.length}`;
  Object.assign($("progress"), { max: steps.length, value: steps.filter(isAnswered).length });
  const sessions = [...new Set(sitting.items.map((item) => item.session))];
  const session = sessions.indexOf(steps[sessionStart].item.session) + 1;
  $("#pause h1").textContent = isPaused() ? `Session ${session} of ${sessions.length} is finished.` : "";
  if ($("#work").hidden) return;
  const { item } = steps[current], isEarlier = current < firstUnanswered();
  $("#work").classList.toggle("wide", item.pictures.length > 1);
  $("#status").textContent = sitting.status || (isEarlier ? "You have gone back. A key now replaces the marked answer." : notice);
  $("#back").disabled = current === sessionStart;
  $("#forward").disabled = !isEarlier;
  drawRatedSlice(item);
  $("#marks").replaceChildren(...item.marks.map((mark, number) => drawMark(item, mark, number + 1)));
  $("#questions").replaceChildren(...sitting.questions.map((_, offset) => drawQuestion(index * count + offset)));
  enableAnswers();
  $("[aria-current=true]").scrollIntoView({ block: "nearest" });
}

function drawRatedSlice({ stack, pictures }) {
  $("#rated").hidden = !stack || stack.rated === null || stack.slices === 1;
  if ($("#rated").hidden) return;
  if (!$("#rated img").src.endsWith(pictures[0])) $("#rated img").src = `pictures/${pictures[0]}`;
  $("#rated span").textContent = `Rate slice ${stack.rated + 1}. Its neighbours are there to help. Click to return to it.`;
  $("#rated").onclick = () => showSlice(stack.rated);
}

function drawMark(item, mark, number) {
  return element("span", {},
    element("button", { onclick: () => showSlice(mark.slice) }, `Mark ${number}, slice ${mark.slice + 1}`),
    element("button", {
      ariaLabel: `Remove mark ${number}`, onclick: (event) => event.detail > 1 || toggleMark(item, mark),
    }, "×"));
}

function drawQuestion(step) {
  const { item, question } = steps[step];
  const buttons = question.choices.map((choice) => element("button", {
    className: choice.label ? "" : "bare",
    ariaPressed: String(item.answers[question.name] === choice.value),
    onclick: (event) => event.detail > 1 || enqueue(() => answer(step, choice)),
  }, element("kbd", {}, choice.key.toUpperCase()), choice.label));
  return element("section", { ariaCurrent: String(step === current) },
    element("h2", {}, question.text), element("div", {}, ...buttons));
}

function press(key) {
  const choice = steps[current]?.question.choices.find((choice) => choice.key === key);
  return choice && answer(current, choice);
}

const move = (by) => enqueue(() => go(current + by));
const MOVES = { arrowleft: -1, backspace: -1, arrowright: 1 };

addEventListener("keydown", (event) => {
  if (!sitting || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  if (event.target.type === "range" && key.startsWith("arrow")) return;
  if (sitting.questions.some((question) => question.choices.some((choice) => choice.key === key))) {
    // Neither a held key nor one that was struck twice may answer the next picture too.
    const isStray = event.repeat || (settling && (settling.key ?? key) === key);
    if (!isStray) enqueue(() => press(key));
  } else if (Object.hasOwn(MOVES, key)) {
    event.preventDefault();
    move(MOVES[key]);
  } else if (Object.hasOwn(VIEWER_KEYS, key)) {
    event.preventDefault();
    VIEWER_KEYS[key]();
  }
});
$("#back").onclick = $("#review").onclick = $("#pause-back").onclick = () => move(-1);
$("#forward").onclick = () => move(1);
$("#proceed").onclick = () => enqueue(() => go(sessionStart = current));
$("#leave").onclick = () => { sessionStorage.clear(); location.reload(); };
$("#welcome").onsubmit = (event) => { event.preventDefault(); enqueue(() => identify($("#name").value.trim())); };

const returning = sessionStorage.getItem("rater");
if (IS_SHARED) {
  enqueue(() => start("anyone"));
  setInterval(() => sitting && enqueue(refreshShared), REFRESH_MS);
} else {
  askName();
  if (returning) enqueue(() => identify(returning));
}

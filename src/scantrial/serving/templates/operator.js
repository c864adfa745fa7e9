"use strict";
const POLL_MS = 500, TIMEOUT_MS = 10000;
const OUTCOMES = {
  receiving: "Receiving", rescan: "Rescan", resend: "Resend",
  positive: "Positive", negative: "Negative", assessed: "Assessed",
};
const $ = id => document.getElementById(id);
let state = null;     // the server's last answer to /scans
let chosen = null;    // the scan that the operator picked, or null to follow the newest
let pageStarts = [];  // for each step back through the list, the id that its scans come before
let timer, lastRequest = 0;

// All text goes in through append(), so none is ever read as markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

// The page's own query holds its token.
function address(path, parameters = {}) {
  const query = new URLSearchParams(location.search);
  for (const [name, value] of Object.entries(parameters)) if (value) query.set(name, value);
  return `${path}?${query}`;
}

function formatTime(text) {
  const time = new Date(text);
  const isToday = time.toDateString() === new Date().toDateString(), clock = {hourCycle: "h23"};  // as in DICOM
  return isToday ? time.toLocaleTimeString([], clock) : time.toLocaleString([], clock);
}

function describeTimes(scan) {
  return [scan.series_time && `acquired ${scan.series_time}`, `received ${formatTime(scan.received)}`]
    .filter(Boolean).join(", ");
}

function thumbnail(scan) {
  if (!scan.has_thumbnail) return make("span", {className: "thumbnail"}, scan.status === "receiving" ? "…" : "No image");
  return make("img", {className: "thumbnail", alt: "A middle slice", src: address(`/scans/${scan.id}/thumbnail.png`)});
}

const needsCaution = scan => !scan.rescan && scan.quality && scan.quality.verdict !== "pass";
// With nothing called positive or negative, a quality that did not pass is all that there is to say.
const kindOf = scan => scan.outcome === "assessed" && needsCaution(scan) ? "caution" : scan.outcome;

function tags(scan) {
  return [
    kindOf(scan) !== "caution" && make("span", {className: `tag ${scan.outcome}`}, OUTCOMES[scan.outcome]), " ",
    needsCaution(scan) && make("span", {className: "tag caution"}, `Quality ${scan.quality.verdict}`),
  ];
}

function dismissalButton(scan) {
  const onclick = async event => {
    if (event.detail > 1) return;  // The second click of two would land on the next call.
    const method = scan.is_open_call ? "PUT" : "DELETE";
    // If this fails, the call stays, and the next refresh says that the server does not answer.
    await fetch(address(`/scans/${scan.id}/dismissal`), {method}).catch(() => {});
    refresh();
  };
  return make("button", {type: "button", onclick}, scan.is_open_call ? "Dismiss" : "Restore the call");
}

function card(scan) {
  const open = scan.is_open_call;
  return make("article", {className: `card ${kindOf(scan)}${open ? " open" : ""}`, role: open ? "alert" : "status"},
    thumbnail(scan),
    make("div", {className: "title"},
      make("h3", {}, scan.headline),
      make("p", {}, make("span", {className: "label"}, scan.label), ` · ${describeTimes(scan)}`)),
    make("div", {className: "reasons"},
      ...scan.explanation.map(sentence => make("p", {}, sentence)),
      scan.dismissed && make("p", {className: "note"}, `Dismissed at ${formatTime(scan.dismissed)}.`)),
    (open || scan.dismissed) && dismissalButton(scan));
}

function detail(scan) {
  const entry = (term, answer, more) => [make("dt", {}, term), make("dd", {}, answer, more && make("small", {}, more))];
  const plot = (kind, alt) => make("img", {alt, src: address(`/scans/${scan.id}/${kind}.svg`)});
  const findings = scan.status === "receiving" ? [] : [...scan.findings, scan.quality_finding];
  const facts = [
    scan.protocol && `Protocol ${scan.protocol}`, describeTimes(scan),
    scan.source === "folder" ? "from the watched folder" : "over MRD",
  ].filter(Boolean).join(", ");
  return make("div", {},
    make("h2", {}, scan.label),
    make("div", {className: "summary"}, thumbnail(scan), make("div", {},
      make("p", {}, ...tags(scan)),
      ...scan.explanation.map(sentence => make("p", {}, sentence)),
      scan.dismissed && make("p", {}, `Dismissed at ${formatTime(scan.dismissed)}. `, dismissalButton(scan)))),
    make("dl", {}, ...findings.flatMap(finding => entry(finding.target, finding.answer, finding.detail))),
    scan.quality && scan.quality.reason !== "no anatomy" && make("div", {id: "plots"},
      plot("slices", "Each slice's quality score against the pass mark"),
      plot("verdicts", "How many slices pass, are moderate and fail")),
    ...scan.notes.map(note => make("p", {className: "note"}, note)),
    make("p", {className: "note"}, `${facts[0].toUpperCase()}${facts.slice(1)}.`,
      scan.model && ` Read by ${scan.model}, version ${scan.model_version}.`));
}

function listItem(scan) {
  const onclick = () => {
    chosen = scan;
    draw();
    $("detail").scrollIntoView({block: "nearest"});
  };
  return make("li", {}, make("button", {type: "button", value: scan.id, onclick}, thumbnail(scan),
    make("span", {}, scan.label,
      make("span", {className: "when"}, ...tags(scan), " ", make("span", {className: "note"}, formatTime(scan.received))))));
}

// Only scans that changed are drawn again, so that focus stays and an alert is announced once.
function fill(id, scans, build) {
  const parent = $(id), keyOf = scan => JSON.stringify([scan, new Date().toDateString()]);
  const keys = new Set(scans.map(keyOf));
  for (const child of [...parent.children]) if (!keys.has(child.key)) child.remove();
  scans.forEach((scan, place) => {
    const key = keyOf(scan), present = parent.children[place] ?? null;
    if (present?.key !== key) parent.insertBefore(Object.assign(build(scan), {key}), present);
  });
  while (parent.children.length > scans.length) parent.lastChild.remove();
}

function say(id, text) {
  if ($(id).textContent !== text) $(id).textContent = text;
  $(id).hidden = !text;
}

function draw() {
  const {scans, latest, calls, call_count: callCount, health} = state;
  say("model", health.model ? `Model ${health.model}, version ${health.model_version}` : "Quality gate");

  fill("calls", calls, card);
  $("attention").hidden = !callCount;
  say("reminder", callCount ? `${callCount} ${callCount > 1 ? "calls" : "call"} to answer` : "");
  say("more-calls", callCount > calls.length ? `Earlier calls appear as these are dismissed: ${callCount - calls.length} more.` : "");
  const urgent = ["rescan", "resend"].find(outcome => calls.some(scan => scan.outcome === outcome));
  document.title = urgent ? `${urgent.toUpperCase()} · scantrial` : "scantrial";

  const answered = latest.filter(scan => !scan.is_open_call);
  fill("banners", answered, card);
  $("waiting").hidden = latest.length > 0;
  $("now").hidden = latest.length > 0 && !answered.length;

  const shown = [...scans, ...latest, ...calls].find(scan => scan.id === chosen?.id) ?? chosen ?? latest[0];
  fill("detail", shown ? [shown] : [], detail);
  fill("scans", scans, listItem);
  for (const button of $("scans").querySelectorAll("button")) {
    button.setAttribute("aria-current", Number(button.value) === shown?.id);
  }
  $("history").hidden = !latest.length;
  $("none").hidden = scans.length > 0;
  $("older").disabled = !state.has_older;
  $("newer").disabled = !pageStarts.length && !$("day").value;
}

function endOfChosenDay() {
  const {value, validity} = $("day");  // Its year may be only half typed.
  return value && validity.valid && new Date(`${value}T24:00`).toISOString();  // in local time
}

async function refresh() {
  clearTimeout(timer);
  const request = ++lastRequest, isBrowsing = pageStarts.length || $("day").value;
  let answer = null, problem = "The server does not answer. What is shown may be out of date.";
  try {
    const url = address("/scans", {before: pageStarts.at(-1), until: endOfChosenDay()});
    const response = await fetch(url, {signal: AbortSignal.timeout(TIMEOUT_MS)});
    if (response.ok) answer = await response.json();
    else if (response.status === 401) problem = (await response.json()).detail;
  } catch {}
  if (request !== lastRequest) return;  // The operator has asked for something else since.
  timer = setTimeout(refresh, POLL_MS);
  document.body.classList.toggle("stale", !answer);
  say("problem", answer ? answer.health.problems.join(" ") : problem);
  if (!answer) return;
  if (answer.latest[0]?.id !== state?.latest[0]?.id && !isBrowsing) chosen = null;
  state = answer;
  draw();
}

function turnPage(starts) {
  pageStarts = starts;
  $("scans").scrollTop = 0;
  refresh();
}
$("older").onclick = () => turnPage([...new Set([...pageStarts, state.scans.at(-1).id])]);
$("newer").onclick = () => {
  if (!pageStarts.length) $("day").value = "";
  turnPage(pageStarts.slice(0, -1));
};
$("day").onchange = () => turnPage([]);
refresh();

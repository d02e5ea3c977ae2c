"use strict";
// What is shown is decided by the URL's fragment, so every view has a link, and Back works.

const PAGE_ROWS = 25, FAILURE_ROWS = 6, CELLS = 32, BINS = 11, TIMELINE_HEIGHT = 240;
const BLAMES = ["guest", "caller", "infrastructure"];

const byId = (id) => document.getElementById(id);
const data = (id) => JSON.parse(byId(id).textContent);
const about = data("about");
const episodes = data("rows").map(
  ([task, variant, failure, repeat, reward, retries, start, seconds, block], number) => ({
    number, repeat, reward, retries, start, seconds, block,
    task: about.names[task], variant: about.names[variant], failure: about.names[failure],
  }),
);

// Text

/** Controls and invisible formatting become escapes, so that no text can disguise itself. */
function printable(text) {
  const active = /(?![\n\t\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}]/gu;
  return String(text).replaceAll("\r\n", "\n").replace(active, (character) => {
    const code = character.codePointAt(0).toString(16);
    return code.length > 2 ? `\\u${code.padStart(4, "0")}` : `\\x${code.padStart(2, "0")}`;
  });
}

const nodes = (children) => children.flat(3)
  .filter((child) => child || child === 0)
  .map((child) => (child instanceof Node ? child : printable(child)));

/** The only way in which anything enters the page. `kind` is TAG or TAG.CLASS. */
function make(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const child of nodes(children)) element.append(child);
  return element;
}

const show = (id, ...children) => byId(id).replaceChildren(...nodes(children));
const titled = (element, title) => Object.assign(element, { title: printable(title) });
const count = (number) => number.toLocaleString("en");
const figure = (number) => (number === null ? "–" : String(Number(number.toPrecision(4))));
const moment = (seconds) => new Date(seconds * 1000).toLocaleString("sv", { timeZone: "UTC" });
const nameOf = (episode) => `${episode.task} / ${episode.variant} / ${episode.repeat}`;

function duration(seconds) {
  if (seconds < 120) return `${Number(seconds.toFixed(seconds < 10 ? 2 : 1))} s`;
  return seconds < 7200 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

// Figures

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const least = (numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);
const most = (numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);

function summary(members) {
  const rewards = members.map((each) => each.reward).filter((reward) => reward !== null);
  const any = rewards.length > 0;
  return {
    members, rewards,
    size: members.length,
    failed: members.filter((each) => each.failure).length,
    mean: any ? sum(rewards) / rewards.length : null,
    spread: any ? most(rewards) - least(rewards) : null,
  };
}

const all = summary(episodes);
const tasks = Array.from(
  Map.groupBy(episodes, (each) => each.task), ([task, members]) => ({ task, ...summary(members) }),
);
const timed = episodes.filter((each) => each.start !== null).sort((a, b) => a.start - b.start);
const began = timed[0]?.start, ended = most(timed.map((each) => each.start + each.seconds));
const lowest = Math.min(0, least(all.rewards)), highest = Math.max(1, most(all.rewards));

const share = (reward) => (reward / 2 - lowest / 2) / (highest / 2 - lowest / 2); // cannot overflow
const toneOfShare = (part) => `r${part === 1 ? 4 : Math.ceil(part * 3)}`;

// A failure is its blame, its stage and its code, with spaces between.
const blameOf = (failure) => failure.split(" ", 1)[0];
const worded = (failure) => failure?.replace(/ (\w+) /, ", in $1: ");

function toneOf({ failure, reward }) {
  if (failure) return blameOf(failure);
  return reward === null ? "none" : toneOfShare(share(reward));
}

// Links and tables

let view = new URLSearchParams();

function address(changes) {
  const next = new URLSearchParams(view);
  for (const [name, value] of Object.entries(changes)) {
    if (value === null) next.delete(name);
    else next.set(name, value);
  }
  return `#${next.size ? next : "all"}`; // an empty fragment would scroll to the top
}

function link(changes, ...children) {
  const element = make("a", ...children);
  element.href = address(changes);
  element.onclick = () => { element.href = address(changes); }; // the view may have changed since
  return element;
}

const only = (filter) => ({ task: null, failure: null, "episodes-page": null, ...filter });
const open = (episode) => ({ episode: episode.number + 1 });

/** A column is a heading, a function that gives a cell, and perhaps a field to sort by. */
function table(name, rows, columns, pageRows = PAGE_ROWS) {
  const order = view.get(`${name}-by`) ?? "", field = order.replace(/^-/, "");
  if (columns.some((column) => column[2] === field)) {
    const sign = order === field ? 1 : -1, { compare } = new Intl.Collator("en", { numeric: true });
    rows = rows.toSorted(({ [field]: a }, { [field]: b }) => (a === null) - (b === null)
      || sign * (typeof a === "string" ? compare(a, b) : a - b));
  }
  const pages = Math.max(1, Math.ceil(rows.length / pageRows));
  const page = Math.min(Math.max(parseInt(view.get(`${name}-page`)) || 1, 1), pages);
  const turn = (to, text) => to >= 1 && to <= pages && link({ [`${name}-page`]: to }, text);
  const heading = ([text, , by]) => make("th", !by ? text : link(
    { [`${name}-by`]: order === by ? `-${by}` : by, [`${name}-page`]: null },
    text, by === field && (order === by ? " ↑" : " ↓"),
  ));
  const shown = rows.slice((page - 1) * pageRows, page * pageRows);
  return [
    make("table", make("tr", columns.map(heading)),
      shown.map((row) => make("tr", columns.map(([, cell]) => make("td", cell(row)))))),
    pages > 1 && make("nav", make("span", `Page ${count(page)} of ${count(pages)}`),
      turn(page - 1, "Previous"), turn(page + 1, "Next")),
  ];
}

const facts = (pairs) => pairs.filter(([, value]) => value || value === 0)
  .map(([name, value]) => [make("dt", name), make("dd", value)]);

// The overview

function drawHeading() {
  document.title = printable(`${about.title} · aenv report`);
  const repeated = episodes.length
    - new Set(episodes.map((each) => JSON.stringify([each.task, each.variant, each.repeat]))).size;
  const notes = [
    ...about.notes,
    repeated > 0 && `Results that repeat an earlier episode: ${count(repeated)}. All are counted.`,
  ];
  show("heading", make("h1", about.title),
    timed.length > 0 && make("p.faint", `${moment(began)} to ${moment(ended)} UTC`),
    notes.map((note) => note && make("p.note", note)));
  show("totals", facts([
    ["Episodes", count(all.size)],
    ["Tasks", count(tasks.length)],
    ["Mean reward", figure(all.mean)],
    ["Failures", count(all.failed)],
    ["Retries", count(sum(episodes.map((each) => each.retries)))],
    ["Elapsed", timed.length > 0 && duration(ended - began)],
  ]).map((pair) => make("div", pair)));
}

function drawHistogram() {
  if (!all.rewards.length) return show("histogram", make("p.faint", "No episode has a reward."));
  const bins = Array(BINS).fill(0);
  for (const reward of all.rewards) bins[Math.round(share(reward) * (BINS - 1))]++;
  const bars = bins.map((size, bin) => {
    const bar = make(`div.${toneOfShare(bin / (BINS - 1))}`, size > 0 && make("span", count(size)));
    bar.style.height = `${(100 * size) / most(bins)}%`;
    return bar;
  });
  const varied = tasks.filter((task) => task.spread > 0).length;
  show("histogram", make("div.bars", bars),
    make("div.ends", [lowest, lowest / 2 + highest / 2, highest].map((n) => make("span", figure(n)))),
    make("p.faint", `${count(all.rewards.length)} of ${count(all.size)} episodes have a reward. `,
      `Rewards vary within ${count(varied)} of ${count(tasks.length)} tasks.`));
}

const failures = Array.from(
  Map.groupBy(episodes.filter((each) => each.failure), (each) => each.failure),
  ([failure, { length: size }]) => ({ failure, size, words: failure.split(" ") }),
).sort((a, b) => b.size - a.size);

function drawFailures() {
  if (!failures.length) return show("failures", make("p.faint", "No episode failed."));
  const totals = BLAMES.map((blame) => {
    const size = sum(failures.filter((row) => row.words[0] === blame).map((row) => row.size));
    return make(`span.dot.${blame}`, link(only({ failure: blame }), `${blame}: ${count(size)}`));
  });
  show("failures", make("p.legend", totals), table("failures", failures, [
    ["Blame", (row) => make(`span.dot.${row.words[0]}`, row.words[0])],
    ["Stage", (row) => row.words[1]],
    ["Error", (row) => link(only({ failure: row.failure }), row.words.slice(2).join(" "))],
    ["Episodes", (row) => count(row.size)],
  ], FAILURE_ROWS));
}

/** Each episode takes a lane that is free, so there are as many lanes as ever ran at once. */
function assignLanes() {
  const end = (each) => each.start + each.seconds;
  const ending = timed.toSorted((a, b) => end(a) - end(b)), free = [];
  let lanes = 0, next = 0;
  for (const each of timed) {
    while (ending[next].lane !== undefined && end(ending[next]) <= each.start + 0.002) {
      free.push(ending[next++].lane);
    }
    each.lane = free.pop() ?? lanes++;
  }
  return lanes;
}

function drawTimeline() {
  if (!timed.length) return show("timeline", make("p.faint", "These results have no start times."));
  const canvas = make("canvas"), lanes = assignLanes(), span = ended - began || 1;
  const laneHeight = Math.min(18, TIMELINE_HEIGHT / lanes), gap = laneHeight > 4 ? 1 : 0;
  const keys = [["r0", "lowest reward"], ["r4", "highest reward"], ...BLAMES.map((b) => [b, b])];
  canvas.style.height = `${lanes * laneHeight}px`;
  show("timeline", canvas,
    make("div.ends", [0, 1, 2, 3, 4].map((part) => make("span", duration((span * part) / 4)))),
    make("div.legend.faint", keys.map(([tone, text]) => make(`span.dot.${tone}`, text)),
      make("span", `At most ${count(lanes)} at once`)));

  function paint() {
    const { clientWidth: width, clientHeight: height } = canvas, style = getComputedStyle(canvas);
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    const pen = canvas.getContext("2d"), colours = {};
    pen.scale(devicePixelRatio, devicePixelRatio);
    for (const each of timed.toSorted((a, b) => !!a.failure - !!b.failure)) { // failures on top
      const tone = toneOf(each);
      pen.fillStyle = colours[tone] ??= style.getPropertyValue(`--${tone}`);
      pen.fillRect(((each.start - began) / span) * width, each.lane * laneHeight,
        Math.max((each.seconds / span) * width - gap, 1), Math.max(laneHeight - gap, 1));
    }
  }
  function under({ offsetX, offsetY }) {
    const time = began + (offsetX / canvas.clientWidth) * span, lane = Math.floor(offsetY / laneHeight);
    return timed.find((e) => e.lane === lane && e.start <= time && time <= e.start + e.seconds);
  }
  canvas.onmousemove = (event) => {
    const episode = under(event);
    titled(canvas, episode ? nameOf(episode) : "");
  };
  canvas.onclick = (event) => {
    const episode = under(event);
    if (episode) location.hash = address(open(episode));
  };
  paint();
  addEventListener("resize", paint);
  matchMedia("(prefers-color-scheme: dark)").onchange = paint;
}

function meter(reward) {
  const filled = make("span");
  filled.style.width = `${reward === null ? 0 : 100 * share(reward)}%`;
  return [make("span.meter", filled), figure(reward)];
}

function cells({ members }) {
  const cell = (each) => {
    const element = titled(link(open(each)), `${nameOf(each)}: ${worded(each.failure) ?? figure(each.reward)}`);
    element.className = toneOf(each);
    return element;
  };
  return make("div.cells", members.slice(0, CELLS).map(cell),
    members.length > CELLS && make("span.faint", `+${count(members.length - CELLS)}`));
}

function drawTasks() {
  const wanted = byId("search").value.toLowerCase();
  show("tasks", table("tasks", tasks.filter(({ task }) => task.toLowerCase().includes(wanted)), [
    ["Task", ({ task }) => titled(link(only({ task: task.toWellFormed() }), task), task), "task"],
    ["Mean reward", (row) => meter(row.mean), "mean"],
    ["Spread", (row) => figure(row.spread), "spread"],
    ["Failures", (row) => count(row.failed), "failed"],
    ["Episodes", (row) => count(row.size), "size"],
    ["", cells],
  ]));
}

function drawEpisodes() {
  const task = view.get("task"), failure = view.get("failure");
  const rows = episodes.filter((each) => (task === null || each.task.toWellFormed() === task)
    && (failure === null || (each.failure && [each.failure, blameOf(each.failure)].includes(failure))));
  show("episodes",
    (task ?? failure) !== null
      && make("p", make("b", task ?? worded(failure)), ` (${count(rows.length)}) `, link(only({}), "Show all")),
    table("episodes", rows, [
      ["Task", (each) => link(open(each), each.task), "task"],
      ["Variant", (each) => link(open(each), each.variant), "variant"],
      ["Repeat", (each) => each.repeat],
      ["Reward", (each) => make(`span.dot.${toneOf(each)}`, figure(each.reward)), "reward"],
      ["Time", (each) => duration(each.seconds), "seconds"],
      ["Retries", (each) => each.retries, "retries"],
      ["Failure", (each) => worded(each.failure), "failure"],
    ]));
}

// One episode

async function recordOf({ block, number }) {
  const packed = Uint8Array.from(atob(data(`block-${block}`)), (byte) => byte.charCodeAt(0));
  const text = new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate"));
  return (await new Response(text).json())[number];
}

function drawStep(step, name, context = []) {
  const remarks = [
    step.exit_code !== undefined && `exit ${step.exit_code}`,
    step.timed_out && "timed out",
    step.oom_killed && "out of memory",
    step.error,
    step.seconds === undefined ? "unfinished" : duration(step.seconds),
    step.truncated && "cut short",
    step.children && `made ${step.children.join(", ")}`,
  ];
  const streams = ["command", "stdout", "stderr"].filter((stream) => step[stream]).map((stream) => {
    const text = make("pre", step[stream]);
    text.dataset.stream = stream;
    return text;
  });
  const tone = step.error || step.exit_code || step.timed_out ? "guest" : step.exit_code === 0 ? "r4" : "r0";
  return make(`div.step.${tone}`,
    make("p", make("b", name), remarks.map((text) => text && make("span", text)),
      context.map((text) => text && make("span.faint", text))),
    streams);
}

function drawTranscript({ steps = [], omitted }, start) {
  if (!steps.length) return make("p.faint", "This result has no transcript.");
  const drawn = steps.map((step) => drawStep(step, step.call, [
    step.stage, step.attempt > 1 && `attempt ${step.attempt}`, step.sandbox,
    start !== null && `at ${duration(Date.parse(step.started_at) / 1000 - start)}`,
  ]));
  return drawn.toSpliced(-1, 0, omitted && make("p.faint", `Steps left out: ${count(omitted)}`));
}

function drawRecord(record, episode) {
  const { error, transcript = {} } = record, tests = Object.entries(record.tests ?? {});
  const folded = (heading, text) => text && make("details", make("summary", heading), make("pre", text));
  const passed = tests.filter(([, outcome]) => outcome === "passed").length;
  // These keep more of the output's end than a step does.
  const outputs = ["act", "grade"].filter((stage) => record[stage]
    && (!transcript.steps || transcript.steps.some((step) => step.stage === stage && step.truncated)));
  return [
    make("dl", facts([
      ["Reason", record.reason],
      ["Retried after", record.retried?.join(", ")],
      ["Ignored", record.ignored?.join(", ")],
      ["Refused", record.refused?.join(", ")],
    ])),
    error && [make("h3", "Error"), make("pre", error.message)],
    make("h3", "Transcript"), drawTranscript(transcript, episode.start),
    outputs.map((stage) => [make("h3", `Output of ${stage}`), drawStep(record[stage], stage)]),
    folded(`Tests: ${count(passed)} of ${count(tests.length)} passed`,
      tests.map(([test, outcome]) => `${outcome.padEnd(8)}${test}`).join("\n")),
    folded("Collected files", Object.entries(record.files ?? {})
      .map(([path, copy]) => `${path} → ${copy ?? "could not be read"}`).join("\n")),
    folded("Value", record.value),
    folded("Metadata", record.metadata),
  ];
}

async function drawEpisode() {
  const asked = view, dialog = byId("episode"), episode = episodes[view.get("episode") - 1];
  if (!episode) return dialog.close();
  const details = episode.block === null
    ? make("p.note", `The page has no room for more of this episode, which is result ${episode.number + 1}.`)
    : drawRecord(await recordOf(episode), episode);
  if (view !== asked) return;
  const panel = make("div", make("span.close", link({ episode: null }, "Close")), make("h2", nameOf(episode)),
    make("dl", facts([
      ["Reward", make(`span.dot.${toneOf(episode)}`, episode.reward ?? "none")],
      ["Failure", worded(episode.failure)],
      ["Started", episode.start !== null && `${moment(episode.start)} UTC`],
      ["Time", duration(episode.seconds)],
    ])),
    details);
  show("episode", Object.assign(panel, { tabIndex: -1 }));
  if (!dialog.open) dialog.showModal();
}

function draw() {
  const before = view;
  view = new URLSearchParams(location.hash.slice(1));
  view.delete("all");
  drawFailures();
  drawTasks();
  drawEpisodes();
  drawEpisode();
  if (["task", "failure"].some((name) => view.has(name) && view.get(name) !== before.get(name))) {
    byId("episodes").parentElement.scrollIntoView();
  }
}

drawHeading();
drawHistogram();
drawTimeline();
draw();
addEventListener("hashchange", draw);
byId("search").oninput = () => {
  view.delete("tasks-page");
  drawTasks();
};
byId("episode").onclick = ({ target, currentTarget }) => { if (target === currentTarget) target.close(); };
byId("episode").onclose = () => { if (view.has("episode")) location.hash = address({ episode: null }); };

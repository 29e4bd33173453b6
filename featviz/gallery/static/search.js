// The search box of a model's page. Its index is loaded when it is first used, a script for each layer.
"use strict";

const MOST_FOUND = 96;
const box = document.getElementById("query");
const units = new Map(); // "subject/layer/key" -> what all runs know of the unit
let loading = null;

const plain = (text) => ` ${text} `.toLowerCase().replace(/[^\p{L}\p{N}]+/gu, " ");
const phrases = new Map(); // each text once, since many units share a word or a photo

function phraseOf(text) {
  let phrase = phrases.get(text);
  if (!phrase) phrases.set(text, (phrase = { text, words: plain(text), fit: 0 }));
  return phrase;
}

const pathOf = (run, ...parts) => [run.folder, ...parts].map(encodeURIComponent).join("/");

window.featviz = {
  runs: [],
  index({ run: folder, layer, rows }) {
    const run = this.runs.find((other) => other.folder === folder);
    for (const [key, name, drawn, texts] of rows) {
      const id = `${run.subject}/${layer}/${key}`;
      if (!units.has(id)) units.set(id, { layer, key, name, run, texts: [], pictures: {} });
      const unit = units.get(id);
      if (drawn && !run.minimize) unit.pictures[run.task] ??= run;
      for (const [text, weight] of texts) unit.texts.push({ phrase: phraseOf(text), weight, task: run.task });
    }
  },
};

function loadIndex() {
  const scripts = featviz.runs.flatMap((run) => Object.entries(run.folders).map(([layer, folder]) =>
    new Promise((done) => document.head.append(Object.assign(document.createElement("script"),
      { src: pathOf(run, "_pages", `${folder}.search.js`), onload: done, onerror: done })))));
  return Promise.all(scripts);
}

// A whole word counts in full, and the start of one a little.
function rate(query) {
  const whole = plain(query), start = whole.trimEnd();
  for (const phrase of phrases.values()) {
    phrase.fit = start && phrase.words.includes(start) ? (phrase.words.includes(whole) ? 1 : 0.01) : 0;
  }
}

function matchOf(unit) {
  let score = 0, best = null, most = 0;
  for (const entry of unit.texts) {
    const own = entry.weight * entry.phrase.fit;
    score += own;
    if (own > most) [best, most] = [entry, own];
  }
  return best && { unit, score, best };
}

// How many units match, and the best few in order. Sorting them all would take most of the time.
function bestMatches() {
  const best = [];
  let count = 0;
  for (const unit of units.values()) {
    const match = matchOf(unit);
    if (!match) continue;
    count += 1;
    if (best.length === MOST_FOUND && match.score <= best.at(-1).score) continue;
    best.splice(best.findLastIndex((other) => other.score >= match.score) + 1, 0, match);
    best.length = Math.min(best.length, MOST_FOUND);
  }
  return { best, count };
}

function tileOf({ unit, best }) {
  const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const runs = [unit.pictures.render, unit.pictures.exemplars].filter(Boolean);
  const shown = runs.length ? runs : Object.values(unit.pictures).slice(0, 1), run = shown[0] || unit.run;
  const name = `${unit.layer}, ${unit.name}`;
  const why = { describe: "suggested: ", exemplars: "photo: " }[best.weight < 2 && best.task] || "";
  const tile = make("a", { className: "tile", title: name, href: `${pathOf(run, "_pages", `${run.folders[unit.layer]}.html`)}#${encodeURIComponent(unit.key)}` });
  const pictures = make("span", { className: shown.length > 1 ? "pair" : "" });
  pictures.append(...shown.map((other) =>
    make("img", { src: pathOf(other, other.folders[unit.layer], `${unit.key}.png`), alt: name, loading: "lazy" })));
  tile.append(pictures, ...[name, why + best.phrase.text].map((textContent) => make("span", { className: "caption", textContent })));
  return tile;
}

async function search() {
  const query = box.value.trim();
  history.replaceState(null, "", `${location.pathname}${query && `?${new URLSearchParams({ q: query })}`}${location.hash}`);
  if (query) await (loading ??= loadIndex());
  if (query !== box.value.trim()) return;
  rate(query);
  const { best, count } = bestMatches();
  document.getElementById("found").replaceChildren(...best.map(tileOf));
  const described = featviz.runs.some((run) => run.task === "describe");
  document.getElementById("found-count").textContent = query &&
    `${count} found. ${described ? "Suggested words are a model's guesses." : "task=describe adds words to search by."}`;
}

box.addEventListener("focus", () => (loading ??= loadIndex()));
box.addEventListener("input", search);
box.form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("pageshow", () => {
  box.value = new URLSearchParams(location.search).get("q") || "";
  if (box.value) search();
});

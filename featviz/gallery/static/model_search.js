// The search box of a model's page. Its index is loaded when it is first used, a script for each layer.
"use strict";

const MOST_FOUND = 96;
const box = $("query");
const units = new Map(); // "subject/layer/key" -> what all runs know of the unit
const phrases = new Map(); // each text once, since many units share a word or a photo
let loading = null, described = 0, lacking = 0; // units that have words, and those that were never given any

function phraseOf(text) {
  if (!phrases.has(text)) phrases.set(text, { text, stems: ` ${stemsOf(text).join(" ")} `, fit: 0, has: 0 });
  return phrases.get(text);
}

featviz.index = ({ run: folder, layer, rows }) => {
  const run = featviz.runs.find((other) => other.folder === folder);
  for (const [key, name, drawn, texts] of rows) {
    const id = `${run.subject}/${layer}/${key}`;
    if (!units.has(id)) units.set(id, { layer, key, name, run, number: /^\d+$/.test(key) ? Number(key) : null, texts: [], pictures: {} });
    const unit = units.get(id);
    if (drawn && !run.minimize) unit.pictures[run.role || run.task] ??= run;
    if (run.role === "words" && !unit.hasWords && texts.some(([, , why]) => why === "word" || why === "guess")) {
      unit.hasWords = true;
      described += 1;
    }
    if (run.role === "words") unit.wasDescribed = true;
    for (const [text, weight, why, thumbnail] of texts) unit.texts.push({ phrase: phraseOf(text), weight, why, thumbnail, run });
  }
};

const loadIndex = () => (loading ??= Promise.all(featviz.runs.flatMap((run) =>
  Object.values(run.folders).map((folder) => loadScript(pathOf(run.folder, "_pages", `${folder}.search.js`))))).then((loaded) => {
  lacking = [...units.values()].filter((unit) => !unit.wasDescribed && (unit.pictures.picture || unit.pictures.photos)).length;
  return loaded;
}));

// The query's layer and number, if it names any, and the rest of it.
function parsed(query) {
  const names = new Map(featviz.runs.flatMap((run) => [...Object.entries(run.aliases), ...Object.keys(run.folders).map((x) => [x, x])])
    .map(([name, layer]) => [name.toLowerCase(), layer]));
  const asked = { layer: null, number: null, rest: [], text: [] };
  const parts = query.toLowerCase().split(/[\s,]+/).filter((part, index, all) => !(/^(channel|unit)$/.test(part) && /^#?\d+$/.test(all[index + 1])));
  for (const [index, part] of parts.entries()) {
    const isNumber = /^#?\d+$/.test(part);
    if (names.has(part) && asked.layer == null && (!isNumber || index < parts.length - 1)) {
      asked.layer = names.get(part);
      continue;
    }
    asked.text.push(part);
    if (isNumber && asked.number == null) asked.number = Number(part.replace("#", ""));
    else asked.rest.push(part);
  }
  return asked;
}

// Each phrase `has` a bit for each of the words in it. This returns the bits of all, if there are several.
// Whole words count in full, above all if they are the whole text, and the start of one a little.
function rate(text) {
  const stems = stemsOf(text), whole = ` ${stems.join(" ")} `;
  for (const phrase of phrases.values()) {
    const isThere = stems.length > 0 && phrase.stems.includes(whole.trimEnd());
    phrase.has = stems.reduce((bits, one, index) => bits | (phrase.stems.includes(` ${one} `) << index), 0);
    phrase.fit = !isThere ? 0 : phrase.stems === whole ? 1 : phrase.stems.includes(whole) ? 0.9 : 0.01;
  }
  return stems.length > 1 ? 2 ** stems.length - 1 : -1;
}

function matchOf(unit, asked) {
  if (asked.layer != null && unit.layer !== asked.layer && !unit.layer.startsWith(`${asked.layer}.`)) return null;
  if (!asked.rest.length && (asked.number == null || asked.number === unit.number)) return { unit, score: 9 - (unit.number ?? 0) / 1e7, best: null };
  // The words may also lie in several of its texts, which counts for less.
  const hasAll = asked.words > 0 && !unit.texts.some((entry) => entry.phrase.fit) &&
    unit.texts.reduce((bits, entry) => bits | entry.phrase.has, 0) === asked.words;
  let score = 0, best = null, most = 0;
  for (const entry of unit.texts) {
    const own = entry.weight * (entry.phrase.fit || (hasAll && entry.phrase.has ? 0.3 : 0));
    score += own;
    if (own > most) [best, most] = [entry, own];
  }
  return best && { unit, score: most + 0.2 * (score - most), best };
}

// How many units match, and the best few in order. Sorting them all would take most of the time.
function bestMatches(asked) {
  const best = [];
  let count = 0;
  for (const unit of units.values()) {
    const match = matchOf(unit, asked);
    if (!match) continue;
    count += 1;
    if (best.length === MOST_FOUND && match.score <= best.at(-1).score) continue;
    best.splice(best.findLastIndex((other) => other.score >= match.score) + 1, 0, match);
    best.length = Math.min(best.length, MOST_FOUND);
  }
  return { best, count };
}

function reasonOf(best) {
  const why = { label: "class", word: "word", guess: "guessed word", photo: "photo", title: "name" }[best?.why];
  return best ? [`${why}: `, element("mark", {}, best.phrase.text)] : "its layer or number";
}

function tileOf({ unit, best }, hasVersions) {
  const { picture, photos } = unit.pictures, run = picture || photos || Object.values(unit.pictures)[0] || unit.run;
  const name = `${unit.layer}, ${unit.name}`, fileOf = (other) => other && pathOf(other.folder, other.folders[unit.layer], `${unit.key}.png`);
  const photo = best?.thumbnail ? pathOf(best.run.folder, "_photos", best.thumbnail) : fileOf(photos);
  const shown = [[fileOf(picture), "drawn"], [photo, "photo"]].filter(([src]) => src);
  if (!shown.length && unit.pictures[run.role || run.task]) shown.push([fileOf(run), run.heading.toLowerCase()]);
  return element("a", { className: shown.length > 1 ? "tile both" : "tile", title: name, href: `${pathOf(run.folder, "_pages", `${run.folders[unit.layer]}.html`)}#${encodeURIComponent(unit.key)}` },
    element("span", { className: "pair" }, shown.map(([src, what]) =>
      element("span", { className: "tagged" }, element("img", { src, alt: `${name}: ${what}`, loading: "lazy" }), element("i", {}, what)))),
    element("span", { className: "caption figure" }, name), element("span", { className: "caption" }, reasonOf(best)),
    hasVersions && element("span", { className: "caption" }, run.whose));
}

async function search() {
  const query = box.value.trim();
  history.replaceState(null, "", `${location.pathname}${query && `?${new URLSearchParams({ q: query })}`}${location.hash}`);
  if (!query) return [fill("found", []), fill("found-count", [])];
  if (!units.size) fill("found-count", "Loading…");
  const loaded = await loadIndex();
  if (query !== box.value.trim()) return;
  const asked = parsed(query);
  // A number beside words is part of a name, as in "IMG 12".
  asked.words = rate(asked.text.join(" "));
  const { best, count } = bestMatches(asked), hasVersions = new Set(featviz.runs.map((run) => run.subject)).size > 1;
  fill("found", best.map((match) => tileOf(match, hasVersions)));
  const advice = lacking ? ` The command python -m featviz task=${box.dataset.wordsTask} adds them.` : "";
  const words = described === units.size ? "" : ` ${described ? `${described} of the ${units.size} units have` : "No unit has"} words to search by.${advice}`;
  fill("found-count", `${count} found${count > 1 ? ", the best first" : ""}.${words} ${loaded.includes(false) ? UNLOADED : ""}`);
}

box.addEventListener("focus", loadIndex);
box.addEventListener("input", search);
box.form.addEventListener("submit", (event) => event.preventDefault());
addEventListener("pageshow", () => {
  // Something may have been typed while the page was still loading.
  box.value ||= new URLSearchParams(location.search).get("q") || "";
  if (box.value) search();
});

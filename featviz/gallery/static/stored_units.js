// What is stored about this model's units, for a layer's page.
"use strict";

const page = $("grid").dataset;
const stored = new Map(); // "run/layer" -> key -> unit
const requested = new Map(); // "run/layer" -> the promise of its script
const unloaded = new Set(); // the layers of which a script is missing or damaged

featviz.add = (data) => stored.set(`${data.run}/${data.layer}`, new Map(data.units.map((unit) => [unit.key, unit])));

const keyOf = (channel) => String(channel).padStart(4, "0");
const labelOf = (layer, channel) => Object.hasOwn(featviz.own.labels, layer) ? featviz.own.labels[layer][channel] : null;

const runUrl = (run) => (run === featviz.own ? "../" : `../../${encodeURIComponent(run.folder)}/`);
const pageUrl = (run, layer, suffix) => `${runUrl(run)}_pages/${encodeURIComponent(run.folders[layer] + suffix)}`;
// A `twin` is one run's record of a unit: {run, layer, unit}.
const fileUrl = ({ run, layer, unit }, suffix) =>
  `${runUrl(run)}${encodeURIComponent(run.folders[layer])}/${encodeURIComponent(unit.key + suffix)}`;
const canFade = (unit) => unit.files.includes(".alpha.png");
const pictureUrl = (twin) => fileUrl(twin, $("fade").checked && canFade(twin.unit) ? ".alpha.png" : ".png");
const linkTo = (layer, key) =>
  `#${layer === page.layer ? "" : `${encodeURIComponent(layer)}/`}${encodeURIComponent(key)}`;

// The runs on the same model that have this layer: this page's own first, then the largest.
function runsWith(layer) {
  const others = featviz.runs.filter((run) => run.subject === featviz.own.subject && run.folder !== featviz.own.folder);
  others.sort((a, b) => a.minimize - b.minimize || b.count - a.count);
  return [featviz.own, ...others].filter((run) => run.folders && Object.hasOwn(run.folders, layer));
}

// Load what up to `most` runs of each task hold of a layer, if `isWanted` takes them.
function load(layer, most, isWanted = () => true) {
  const every = runsWith(layer).filter(isWanted), tasks = [...new Set(every.map((run) => run.task))];
  const runs = tasks.flatMap((task) => every.filter((run) => run.task === task).slice(0, most));
  return Promise.all(runs.map((run) => loadRun(run, layer)));
}

function loadRun(run, layer) {
  const place = `${run.folder}/${layer}`;
  if (!stored.has(place) && !requested.has(place)) {
    requested.set(place, loadScript(pageUrl(run, layer, ".js")).then(() => stored.has(place) || unloaded.add(layer)));
  }
  return requested.get(place);
}

// Up to `most` runs of the layer's table, around this page's own, each with the heads of its column.
function columnsOf(layer, most) {
  const columns = Object.hasOwn(featviz.tables, layer) ? featviz.tables[layer] : [];
  const start = Math.max(Math.min(columns.findIndex((x) => x.place === featviz.own.folder) - most / 2, columns.length - most), 0);
  return columns.slice(start, start + most).map(({ place, heads }) =>
    ({ heads, run: [featviz.own, ...featviz.runs].find((run) => run.folder === place) })).filter(({ run }) => run);
}

const twinsOf = (layer, key, runs = runsWith(layer)) =>
  runs.map((run) => ({ run, layer, unit: stored.get(`${run.folder}/${layer}`)?.get(key) })).filter((twin) => twin.unit);
const firstOf = (twins, kind) => twins.find((twin) => twin.unit.kind === kind && twin.unit.status !== "failed");
// A unit's drawn "picture", its "photos" or its "words", from whichever feature stores those.
const inRole = (twins, role) => twins.find((twin) => twin.run.role === role && twin.unit.status !== "failed");
const maximized = (twins) => inRole(twins.filter((twin) => !twin.run.minimize && twin.unit.steps), "picture");

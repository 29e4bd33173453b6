// What is stored about this model's units, for a layer's page.
"use strict";

const page = $("grid").dataset;
const stored = new Map(); // "run/layer" -> key -> unit
const requested = new Map(); // "run/layer" -> the promise of its script
const unloaded = new Set(); // the layers of which a script is missing or damaged

featviz.add = (data) => stored.set(`${data.run}/${data.layer}`, new Map(data.units.map((unit) => [unit.key, unit])));

function drawing(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.flat());
  return made;
}

const figure = (value) => (value == null ? "–" : String(Number(value.toPrecision(3))));
const percent = (share) => `${share > 0 && share < 0.01 ? Number((share * 100).toPrecision(1)) : Math.round(share * 100)}%`;
const nameOf = (unit) => (unit.label ? `${unit.title}: ${unit.label}` : unit.title);
const keyOf = (channel) => String(channel).padStart(4, "0");
const isChannel = (key) => /^\d+$/.test(key);
const signed = (value) => (value > 0 ? "+" : "−") + figure(Math.abs(value));
const chips = (pairs, spell) => element("div", { className: "chips" },
  pairs.map(([name, value]) => element("span", {}, `${name} `, element("b", {}, spell(value)))));
const strip = (tiles) => element("div", { className: "strip" }, tiles);
const badge = (flag) => flag && element("span", { className: `badge ${flag}`, title: featviz.own.flags[flag] ?? "" }, flag);
const labelOf = (layer, channel) => Object.hasOwn(featviz.own.labels, layer) ? featviz.own.labels[layer][channel] : null;
const note = (...parts) => element("p", { className: "muted" }, ...parts);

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

// Load what up to `most` runs of each of these tasks hold of a layer.
function load(layer, tasks, most) {
  const runs = tasks.flatMap((task) => runsWith(layer).filter((run) => run.task === task).slice(0, most));
  return Promise.all(runs.map((run) => {
    const place = `${run.folder}/${layer}`;
    if (!stored.has(place) && !requested.has(place)) {
      requested.set(place, loadScript(pageUrl(run, layer, ".js")).then(() => stored.has(place) || unloaded.add(layer)));
    }
    return requested.get(place);
  }));
}

const twinsOf = (layer, key, runs = runsWith(layer)) =>
  runs.map((run) => ({ run, layer, unit: stored.get(`${run.folder}/${layer}`)?.get(key) })).filter((twin) => twin.unit);
const firstOf = (twins, kind) => twins.find((twin) => twin.unit.kind === kind && twin.unit.status !== "failed");
const maximized = (twins) => firstOf(twins.filter((twin) => !twin.run.minimize && twin.unit.steps), "picture");

const FILL_IN = "/PATH/TO";
// As in featviz/shell.py: double quotes where every shell reads them alike.
const quoted = (word) => /^[\w@+=:./-]+$/.test(word) ? word :
  /["$`!]|\\\\|\\$/.test(word) ? `'${word.replaceAll("'", `'"'"'`)}'` : `"${word}"`;

// A command, in which all that the reader must fill in is marked.
function commandBox(command) {
  const parts = command.split(/(\/PATH\/TO\/[\w.]*|\bFILL_IN\b)/).map((part, index) => (index % 2 ? element("mark", {}, part) : part));
  return [element("code", {}, parts), parts.length > 1 && note("Put your own path or text in the marked place.")];
}

// The photos that this model, or else another of its versions, has been run on.
function knownPhotos() {
  const known = [featviz.own, ...featviz.runs].filter((run) => run.images && run.command && run.task !== "render");
  return (known.find((run) => run.subject === featviz.own.subject) || known[0])?.images;
}

// The command with these words, for this model and this gallery.
function commandFor(...words) {
  const start = [featviz.own, ...featviz.runs].find((run) => run.subject === featviz.own.subject && run.command);
  return [start?.command || `python -m featviz model=${FILL_IN}/model.py:Name out=${FILL_IN}/gallery`, ...words.map(quoted)].join(" ");
}

// A link to any channel, with its drawn picture and its best crop.
function unitTile(layer, channel, caption, label) {
  const key = keyOf(channel), twins = twinsOf(layer, key);
  const picture = maximized(twins), scanned = firstOf(twins.filter((twin) => twin.unit.strongest?.length), "exemplars");
  const name = `${channel} ${label || twins[0]?.unit.label || labelOf(layer, channel) || ""}`.trim();
  return element("a", { className: `tile ${picture && scanned ? "both" : ""}`, href: linkTo(layer, key), title: `${layer}, channel ${name}` },
    picture && element("img", { src: pictureUrl(picture), alt: `${layer}, channel ${name}` }),
    scanned && crop(scanned, scanned.unit.strongest[0]),
    !picture && !scanned && element("span", { className: "blank" }, "not drawn"),
    element("span", { className: "caption" }, name),
    caption && element("span", { className: "caption figure" }, caption));
}

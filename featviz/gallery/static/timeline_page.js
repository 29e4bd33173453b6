// Each unit's pictures, for the model's weights in order. It reads the search index, which lists the units.
"use strict";

const listed = new Map(); // "run/layer" -> key -> {name, drawn}
featviz.index = ({ run, layer, rows }) =>
  listed.set(`${run}/${layer}`, new Map(rows.map(([key, name, drawn]) => [key, { name, drawn }])));

const runsOf = (line, layer) => featviz.runs.filter((run) => run.line === line && Object.hasOwn(run.folders, layer));
const linesOf = (layer) => [...new Set(featviz.runs.map((run) => run.line))]
  .filter((line) => line && new Set(runsOf(line, layer).map((run) => run.subject)).size > 1);

function offer(id, options, wanted) {
  fill(id, options.map(([value, text]) => element("option", { value }, text)));
  $(id).value = options.some(([value]) => value === wanted) ? wanted : options[0][0];
  return $(id).value;
}

function cell(run, layer, key) {
  const unit = listed.get(`${run.folder}/${layer}`)?.get(key), folder = run.folders[layer];
  return element("td", {}, !unit?.drawn ? element("span", { className: "blank" }, "not drawn") :
    element("a", { className: "tile", href: `../${pathOf(run.folder, "_pages", `${folder}.html`)}#${encodeURIComponent(key)}` },
      element("img", { src: `../${pathOf(run.folder, folder, `${key}.png`)}`, alt: `${unit.name} in ${run.whose}`, loading: "lazy" })));
}

async function show(wanted) {
  const layers = [...new Set(featviz.runs.flatMap((run) => Object.keys(run.folders)))].filter((name) => linesOf(name).length);
  const layer = offer("layer", layers.map((name) => [name, name]), wanted.get("layer"));
  const titleOf = (line) => runsOf(line, layer)[0].title.replace(/weights=.*?(, |(?=\)))/, "").replace(" ()", "");
  const line = offer("line", linesOf(layer).map((x) => [x, titleOf(x)]), wanted.get("line")), runs = runsOf(line, layer);
  history.replaceState(null, "", `?${new URLSearchParams({ layer, line })}${location.hash}`);
  const loaded = await Promise.all(runs.map((run) => loadScript(`../${pathOf(run.folder, "_pages", `${run.folders[layer]}.search.js`)}`)));
  if (layer !== $("layer").value || line !== $("line").value) return;
  fill("trouble", loaded.includes(false) && UNLOADED);
  const units = new Map(runs.flatMap((run) => [...listed.get(`${run.folder}/${layer}`) ?? []]));
  fill("timeline", [element("tr", {}, element("td"), runs.map((run) => element("th", { scope: "col" }, run.whose))),
    [...units].map(([key, { name }]) => element("tr", { id: `unit-${key}` }, element("th", { scope: "row" }, name), runs.map((run) => cell(run, layer, key))))]);
  $(location.hash.slice(1))?.scrollIntoView({ block: "center" });
}

$("controls").addEventListener("input", () => show(new Map([["layer", $("layer").value], ["line", $("line").value]])));
show(new URLSearchParams(location.search));

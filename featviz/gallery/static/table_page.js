// Units down and runs across, for one layer at a time. tables.js has the columns of each layer.
"use strict";

const drawn = new Map(); // column -> key -> unit
featviz.add = ({ units }) => drawn.set(document.currentScript.getAttribute("src"), new Map(units.map((unit) => [unit.key, unit])));

const runUrl = (column) => `../${pathOf(...column.place.split("/"))}`;
const layerUrl = (column, suffix) => `${runUrl(column)}/${pathOf("_pages", column.folder + suffix)}`;
const unitsOf = (column) => drawn.get(layerUrl(column, ".js")) ?? new Map();

function cell(column, key) {
  const unit = unitsOf(column).get(key);
  if (!unit?.files.includes(".png")) return element("td", {}, element("span", { className: "blank" }, unit?.flag ?? "not drawn"));
  const picture = element("img", { loading: "lazy", decoding: "async", src: `${runUrl(column)}/${pathOf(column.folder, `${key}.png`)}`,
    alt: [nameOf(unit), ...column.heads].join(", ") });
  return element("td", {}, element("a", { className: "tile", href: `${layerUrl(column, ".html")}#${encodeURIComponent(key)}` },
    picture, unit.flag && element("span", { className: `badge ${unit.flag}` }, unit.flag)));
}

async function show() {
  const layer = $("layer").value, columns = featviz.tables[layer];
  history.replaceState(null, "", `?${new URLSearchParams({ layer })}${location.hash}`);
  if ($("figure")) fill("figure", `${$("figure").dataset.start} ${quoted(`layer=${layer}`)}`);
  await Promise.all(columns.map((column) => drawn.has(layerUrl(column, ".js")) || loadScript(layerUrl(column, ".js"))));
  if (layer !== $("layer").value) return;
  fill("trouble", columns.some((column) => !unitsOf(column).size) && UNLOADED);
  const units = [...new Map(columns.flatMap((column) => [...unitsOf(column)])).values()];
  const number = (unit) => (isChannel(unit.key) ? Number(unit.key) : Infinity);
  units.sort((a, b) => number(a) - number(b) || 0);
  $("table").style.setProperty("--columns", columns.length);
  fill("table", [
    element("thead", {}, element("tr", {}, element("td"), columns.map((column) =>
      element("th", { scope: "col" }, column.heads.map(headOf))))),
    element("tbody", {}, units.map((unit) => element("tr", { id: `unit-${unit.key}` },
      element("th", { scope: "row" }, nameOf(unit)), columns.map((column) => cell(column, unit.key))))),
  ]);
  $(decodeURIComponent(location.hash.slice(1)))?.scrollIntoView({ block: "center" });
}

const layers = Object.keys(featviz.tables), asked = new URLSearchParams(location.search).get("layer");
const widest = layers.reduce((a, b) => (featviz.tables[b].length > featviz.tables[a].length ? b : a));
fill("layer", layers.map((name) => element("option", { value: name }, `Layer ${name}, in ${featviz.tables[name].length} runs`)));
$("layer").value = layers.includes(asked) ? asked : widest;
$("layer").addEventListener("input", show);
show();

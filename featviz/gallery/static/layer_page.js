// A layer's grid: search, sort and filter, all kept in the URL. Tiles are made as they scroll into view.
"use strict";

const CHUNK = $("map") ? Infinity : 96, CROPS = 4;
const RISING = ["selectivity", ...Object.values(featviz.kinds).flatMap((kind) => kind.rising ?? [])]; // other figures are sorted from the top
const CONTROLS = ["search", "sort", "status", "reverse", "crops", "fade"];
let entries = [], shown = []; // {twin, scanned, described}: this run's record of a unit, and those of its photos and words

const valueOf = (control) => (control.type === "checkbox" ? String(control.checked) : control.value);
const scoreOf = ({ twin, scanned }, score) => twin.unit[score] ?? scanned?.unit[score];

function flagsOf({ twin: { unit }, scanned, described }) {
  const flags = [unit.flag, unit.fragile && "fragile", scanned?.unit.flag, scanned?.unit.duplicate && "duplicate", described?.unit.flag].filter(Boolean);
  return flags.length ? flags : ["ok"];
}

const wordsIn = ({ described }) => (described?.unit.words ?? []).map(([word]) => word);

function readControls() {
  const asked = new URLSearchParams(location.search);
  for (const control of CONTROLS.map($)) {
    if (control.type !== "checkbox") control.value = asked.get(control.id) || "";
    else control.checked = asked.has(control.id) ? asked.get(control.id) === "true" : control.defaultChecked;
  }
}

function writeControls() {
  const usual = (control) => (control.type === "checkbox" ? String(control.defaultChecked) : "");
  const changed = CONTROLS.map($).filter((control) => valueOf(control) !== usual(control));
  const query = String(new URLSearchParams(changed.map((control) => [control.id, valueOf(control)])));
  history.replaceState(history.state, "", `${location.pathname}${query && "?"}${query}${location.hash}`);
}

// 0 for an exact match, 1 for a whole word, 2 for a part of one, and -1 for none.
function closeness(entry, query) {
  const { unit } = entry.twin;
  const number = unit.channel ?? unit.title.match(/^(?:direction|feature|head)\(.*, (\d+)\)$/)?.[1];
  const names = [String(number ?? ""), ...(unit.label || "").split(",").map((name) => name.trim())];
  if (!query || names.some((name) => name.toLowerCase() === query)) return 0;
  const text = [unit.label, !isChannel(unit.key) && unit.title, ...wordsIn(entry)].filter(Boolean).join(" ").toLowerCase();
  const [asked, stems] = [query, text].map(stemsOf);
  if ((asked.length && asked.every((one) => stems.includes(one)) && !/^\d+$/.test(query)) || unit.title.toLowerCase() === query) return 1;
  return !/^\d+$/.test(query) && text.includes(query) ? 2 : -1;
}

// Without this layer's name, and with "channel 7", "#7" and "0007" as "7".
function plainQuery(typed) {
  const names = [page.layer, ...Object.keys(featviz.own.aliases).filter((name) => featviz.own.aliases[name] === page.layer)];
  const [first, ...rest] = typed.trim().toLowerCase().split(/\s+/);
  const isLayer = rest.length > 0 && names.some((name) => name.toLowerCase() === first.replace(/,$/, ""));
  return (isLayer ? rest : [first, ...rest]).join(" ").replace(/^(?:channel |unit )?#?0*(\d+)$/, "$1");
}

function arrange() {
  const query = plainQuery($("search").value), score = $("sort").value, status = $("status").value;
  const ranks = new Map(entries.map((entry) => [entry, closeness(entry, query)]));
  shown = entries.filter((entry) => ranks.get(entry) >= 0 && (!status || flagsOf(entry).includes(status)));
  if (score) {
    // Best first, and units without this score last.
    const order = (RISING.includes(score) ? 1 : -1) * ($("reverse").checked ? -1 : 1);
    shown.sort((a, b) => {
      const [first, second] = [scoreOf(a, score), scoreOf(b, score)];
      return (first == null) - (second == null) || order * (first - second) || 0;
    });
  } else if ($("reverse").checked) shown.reverse();
  shown.sort((a, b) => ranks.get(a) - ranks.get(b));
  $("count").textContent = `${shown.length} of ${entries.length}`;
  $("beside").hidden = !$("grid").classList.toggle("with-crops", $("crops").checked && !$("crops").parentElement.hidden);
  $("grid").replaceChildren();
  extend();
}

function tile(entry) {
  const { twin, scanned } = entry, { unit } = twin, score = $("sort").value, [flag] = flagsOf(entry), words = wordsIn(entry);
  const { remark, style = "" } = featviz.kinds[unit.kind]?.tile?.(unit) ?? {};
  const name = (isChannel(unit.key) ? `${unit.channel} ${unit.label || ""}` : nameOf(unit)) + (remark && !score ? ` · ${remark}` : "");
  const first = ["photos", "words"].includes(twin.run.role) ? 1 : 0; // their own picture is the first crop
  const crops = $("grid").classList.contains("with-crops") && scanned?.unit.strongest.slice(first, first + CROPS);
  const picture = !unit.files.includes(".png") ? element("span", { className: "blank" }, unit.status === "ok" && "not drawn") :
    twin.run.role === "photos" ? crop(twin, unit.strongest[0]) :
      element("img", { loading: "lazy", src: pictureUrl(twin), alt: `${page.layer}, ${nameOf(unit)}` });
  return element("a", { className: "tile", href: linkTo(page.layer, unit.key), title: nameOf(unit), style }, picture,
    crops && element("span", { className: "pair" }, crops.map((photo) => crop(scanned, photo))),
    flag !== "ok" && badge(flag),
    element("span", { className: "caption" }, name),
    score && element("span", { className: "caption figure sorted" }, `${score.replace("_", " ")} ${figure(scoreOf(entry, score))}`),
    words.length > 0 && element("span", { className: "caption figure" }, words.join(", "), !entry.described.unit.tested && " (guessed)"));
}

function extend() {
  const made = $("grid").childElementCount;
  if (made >= shown.length) return;
  $("grid").append(...shown.slice(made, made + CHUNK).map(tile));
  watcher.unobserve($("more")); // observing anew reports again if the end is still in view
  watcher.observe($("more"));
}

const placeInGrid = (key) => shown.findIndex((entry) => entry.twin.unit.key === key);

function focusTile(key) {
  while ($("grid").childElementCount <= placeInGrid(key)) extend();
  $("grid").children[placeInGrid(key)]?.focus();
}

function fillGrid() {
  const [scans, described] = ["photos", "words"].map((role) => runsWith(page.layer).filter((run) => run.role === role));
  const own = stored.get(`${featviz.own.folder}/${page.layer}`);
  if (!own || unloaded.has(page.layer)) fill("trouble", UNLOADED);
  entries = [...own?.values() ?? []].map((unit) => ({
    twin: { run: featviz.own, layer: page.layer, unit },
    scanned: inRole(twinsOf(page.layer, unit.key, scans), "photos"),
    described: inRole(twinsOf(page.layer, unit.key, described), "words"),
  }));
  const hasPhotos = entries.some((entry) => entry.scanned);
  $("fade").parentElement.hidden = !entries.some((entry) => canFade(entry.twin.unit));
  $("crops").parentElement.hidden = !hasPhotos || featviz.own.is_paired;
  for (const option of $("controls").querySelectorAll(".of-photos")) option.hidden = !hasPhotos;
  if ($("sheet")) fill("sheet", commandBox(`${featviz.own.sheet_command} ${quoted(`layer=${page.layer}`)}`));
  readControls();
  arrange();
}

const watcher = new IntersectionObserver((seen) => seen.at(-1).isIntersecting && extend(), { rootMargin: "400px" });
$("controls").addEventListener("input", () => {
  writeControls();
  arrange();
});
$("controls").addEventListener("submit", (event) => event.preventDefault());

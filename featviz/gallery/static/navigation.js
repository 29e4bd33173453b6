// Which unit is open follows the URL: #KEY, #LAYER/KEY, and either with ,PHOTO after it.
// Each entry of the history knows how many steps it lies from the grid, so that closing undoes them all.
"use strict";

let steps = 0, fromGrid = true, lastInGrid = null, lastShown = null;

function place() {
  const parts = location.hash.match(/^#(?:([^/]*)\/)?([^,/]+)(?:,(\d+))?$/);
  try {
    const layer = parts[1] ? decodeURIComponent(parts[1]) : page.layer;
    const key = decodeURIComponent(parts[2]);
    return { layer: featviz.own.aliases[layer] ?? layer, key: isChannel(key) ? keyOf(Number(key)) : key, photo: parts[3] && Number(parts[3]) };
  } catch {
    return null; // no unit is named, or not readably
  }
}

async function follow() {
  const wanted = place(), hash = location.hash;
  if (wanted) await loadUnit(wanted.layer, wanted.key);
  if (hash !== location.hash) return;
  const channels = featviz.own.channels[wanted?.layer], isThere = wanted && isChannel(wanted.key) && Number(wanted.key) < channels;
  if (!wanted || !(isThere || twinsOf(wanted.layer, wanted.key).length)) {
    if (wanted && !unloaded.has(wanted.layer)) fill("trouble", `There is no such unit in ${wanted.layer}.${channels ? ` Its channels are 0 to ${channels - 1}.` : ""}`);
    $("photo").close();
    $("unit").close();
    if (lastShown) focusTile(lastInGrid);
    lastShown = null;
    return;
  }
  const link = linkTo(wanted.layer, wanted.key);
  if (link !== lastShown) showUnit(wanted.layer, wanted.key);
  if (!$("unit").open) $("unit").showModal();
  if (link !== lastShown) $("unit").scrollTop = history.state?.inView ?? 0;
  lastShown = link;
  if (wanted.layer === page.layer && placeInGrid(wanted.key) >= 0) lastInGrid = wanted.key;
  $("previous").disabled = !neighbour(-1);
  $("next").disabled = !neighbour(1);
  $("back").hidden = steps < (fromGrid ? 2 : 1);
  if (wanted.photo == null || !showPhoto(wanted.layer, wanted.key, wanted.photo)) $("photo").close();
  else if (!$("photo").open) $("photo").showModal();
}

function arrive(isFirst) {
  const isNew = isFirst || !place();
  ({ steps, fromGrid } = history.state || (isNew ? { steps: 0, fromGrid: !place() } : { steps: steps + 1, fromGrid }));
  history.replaceState({ ...history.state, steps, fromGrid }, "");
  follow();
}

function replace(hash) {
  if (!hash) [steps, fromGrid] = [0, true];
  history.replaceState({ steps, fromGrid }, "", location.pathname + location.search + hash);
  follow();
}

function neighbour(step) {
  const index = place()?.layer === page.layer ? placeInGrid(place().key) : -1;
  return index >= 0 && shown[index + step];
}

const move = (step) => neighbour(step) && replace(linkTo(page.layer, neighbour(step).twin.unit.key));

function onKey(event) {
  if (event.key === "Escape" && $("photo").open) { // left to itself, a browser may close both dialogs
    event.preventDefault();
    return $("photo").close();
  }
  if (event.altKey || event.ctrlKey || event.metaKey || $("photo").open) return;
  const across = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (place()) return across && move(across);
  const tiles = [...$("grid").children], index = tiles.indexOf(document.activeElement);
  const columns = getComputedStyle($("grid")).gridTemplateColumns.split(" ").length;
  const step = across || { ArrowUp: -columns, ArrowDown: columns }[event.key];
  if (index >= 0 && step) {
    event.preventDefault();
    tiles[index + step]?.focus();
  }
}

for (const dialog of [$("unit"), $("photo")]) {
  dialog.querySelector(".close").addEventListener("click", () => dialog.close());
  // The dialog has no padding, so a click that lands on it is one on its backdrop.
  dialog.addEventListener("click", (event) => event.target === dialog && dialog.close());
}
$("unit").addEventListener("close", () => {
  if (!place() || $("unit").open) return;
  if (fromGrid && steps) history.go(-steps);
  else replace("");
});
$("photo").addEventListener("close", () => {
  if (place()?.photo == null || $("photo").open) return;
  if (steps) history.back();
  else replace(lastShown);
});
$("fade-unit").addEventListener("input", () => {
  $("fade").checked = $("fade-unit").checked;
  writeControls();
  arrange();
  showUnit(place().layer, place().key);
});
$("back").addEventListener("click", () => history.back());
$("previous").addEventListener("click", () => move(-1));
$("next").addEventListener("click", () => move(1));
addEventListener("hashchange", (event) => {
  if (!new URL(event.oldURL).hash) [steps, fromGrid] = [0, true];
  if (event.newURL === location.href) arrive(false);
});
addEventListener("pageshow", () => { // after the browser has put its own memory into the controls
  const before = CONTROLS.map($).map(valueOf).join();
  readControls();
  if (before !== CONTROLS.map($).map(valueOf).join()) arrange();
});
addEventListener("keydown", onKey);
// Each entry of the history also keeps how far the view and the grid were scrolled when it was left.
const keepPlace = () => history.replaceState({ ...history.state, inView: $("unit").scrollTop, inGrid: scrollY }, "");
addEventListener("click", (event) => event.target.closest("a") && keepPlace(), true);
addEventListener("pagehide", keepPlace);

function returnToPlace() {
  const top = history.state?.inGrid ?? 0;
  while (document.body.offsetHeight < top + innerHeight && $("grid").childElementCount < shown.length) extend();
  if (top) scrollTo(0, top);
}

fillGrid();
arrive(true);
load(page.layer, MOST_FOR_TILES, (run) => ["photos", "words"].includes(run.role)).then((runs) => {
  if (runs.some(Boolean)) fillGrid();
  returnToPlace();
});

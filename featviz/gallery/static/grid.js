// A layer's grid: search, sort, filter, links and keys. Tiles are made as they scroll into view.
"use strict";

const CHUNK = 96;
const otherUnits = new Map(); // run -> key -> unit
let others = [], units = null, shown = [], current = null, othersRequested = false;

// Each layer's data script calls this: first the page's own, later those of other runs.
window.featviz = {
  runs: [], // all of this model's, from runs.js
  add(data) {
    if (units) {
      otherUnits.set(data.run, new Map(data.units.map((unit) => [unit.key, unit])));
      if ($("unit").open) followLink();
    } else {
      units = data.units;
      $("fade").parentElement.hidden = !units.some(canFade);
      others = this.runs
        .filter((x) => x.folder !== data.run && x.subject === page.subject && x.layers.includes(page.layer))
        .map((x) => ({ ...x, run: x.folder }));
      arrange();
      followLink();
    }
  },
};

function matches(unit, query, status) {
  if (status && ![unit.status, unit.flag, unit.fragile && "fragile"].includes(status)) return false;
  if (/^\d+$/.test(query) && unit.channel != null) {
    return unit.channel === Number(query) || (unit.label || "").split(/[\s,]+/).includes(query);
  }
  return nameOf(unit).toLowerCase().includes(query);
}

function arrange() {
  const query = $("search").value.trim().toLowerCase(), score = $("sort").value;
  shown = units.filter((unit) => matches(unit, query, $("status").value));
  if (score) {
    // Best first, and units without this score last.
    const order = (score === "selectivity" ? 1 : -1) * ($("reverse").checked ? -1 : 1);
    shown.sort((a, b) => (a[score] == null) - (b[score] == null) || order * (a[score] - b[score]) || 0);
  } else if ($("reverse").checked) shown.reverse();
  $("count").textContent = `${shown.length} of ${units.length}`;
  $("grid").replaceChildren();
  extend();
}

function tile(unit) {
  const flag = unit.flag, score = $("sort").value;
  const name = /^\d+$/.test(unit.key) ? `${unit.channel} ${unit.label || ""}` : nameOf(unit);
  return element("a", { className: "tile", href: `#${encodeURIComponent(unit.key)}`, title: nameOf(unit) },
    unit.status === "failed" ? element("span", { className: "blank" }) :
      element("img", { loading: "lazy", src: pictureUrl(unit), alt: `${page.layer}, ${nameOf(unit)}` }),
    flag && element("span", { className: `badge ${flag}` }, flag),
    element("span", { className: "caption" }, score ? `${figure(unit[score])} · ${name}` : name));
}

function extend() {
  const made = $("grid").childElementCount;
  if (made >= shown.length) return;
  $("grid").append(...shown.slice(made, made + CHUNK).map(tile));
  watcher.unobserve($("more")); // observing anew reports again if the end is still in view
  watcher.observe($("more"));
}

function followLink() {
  current = units.find((unit) => `#${encodeURIComponent(unit.key)}` === location.hash);
  if (!current) return $("unit").close();
  if (!othersRequested) {
    othersRequested = true;
    document.head.append(...others.map((other) =>
      element("script", { src: `${runUrl(other.run)}_pages/${encodeURIComponent(page.folder)}.js` })));
  }
  const twins = others.map((other) => ({ ...other, unit: otherUnits.get(other.run)?.get(current.key) }));
  showUnit(current, twins.filter((twin) => twin.unit));
  $("previous").disabled = !neighbour(-1);
  $("next").disabled = !neighbour(1);
  if (!$("unit").open) $("unit").showModal();
}

const neighbour = (step) => shown[shown.indexOf(current) + step];

function move(step) {
  if (!neighbour(step)) return;
  history.replaceState(null, "", `#${encodeURIComponent(neighbour(step).key)}`);
  followLink();
}

function onKey(event) {
  if (event.altKey || event.ctrlKey || event.metaKey) return;
  const across = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if ($("unit").open) return across && move(across);
  const tiles = [...$("grid").children], index = tiles.indexOf(document.activeElement);
  const columns = getComputedStyle($("grid")).gridTemplateColumns.split(" ").length;
  const step = across || { ArrowUp: -columns, ArrowDown: columns }[event.key];
  if (index >= 0 && step) {
    event.preventDefault();
    tiles[index + step]?.focus();
  }
}

const watcher = new IntersectionObserver((seen) => seen.at(-1).isIntersecting && extend(), { rootMargin: "400px" });
$("controls").addEventListener("input", arrange);
$("controls").addEventListener("submit", (event) => event.preventDefault());
$("fade-unit").addEventListener("input", () => {
  $("fade").checked = $("fade-unit").checked;
  arrange();
  followLink();
});
$("previous").addEventListener("click", () => move(-1));
$("next").addEventListener("click", () => move(1));
$("close").addEventListener("click", () => $("unit").close());
$("unit").addEventListener("close", () => {
  if (!current || $("unit").open) return;
  history.replaceState(null, "", location.pathname);
  $("grid").children[shown.indexOf(current)]?.focus();
});
addEventListener("hashchange", followLink);
addEventListener("keydown", onKey);

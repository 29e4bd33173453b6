// The view of one unit. Stored text only ever reaches the page as text nodes or URL parts.
"use strict";

const $ = (id) => document.getElementById(id);
const page = $("grid").dataset;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.filter(Boolean));
  return made;
}

// `run` is another run's folder, or nothing for this page's own.
const runUrl = (run) => (run ? `../../${encodeURIComponent(run)}/` : "../");
const fileUrl = (unit, suffix, run) =>
  `${runUrl(run)}${encodeURIComponent(page.folder)}/${encodeURIComponent(unit.key + suffix)}`;
const canFade = (unit) => unit.files.includes(".alpha.png");
const pictureUrl = (unit, run) => fileUrl(unit, $("fade").checked && canFade(unit) ? ".alpha.png" : ".png", run);
const figure = (value) => (value == null ? "–" : String(Number(value.toPrecision(3))));
const nameOf = (unit) => (unit.label ? `${unit.title}: ${unit.label}` : unit.title);

const commonScores = (unit) => [
  ["Activation", figure(unit.activation)],
  unit.baseline != null && ["Baseline", `${figure(unit.baseline)} at the start`],
  unit.robustness != null && ["Robustness", `${Math.round(unit.robustness * 100)}% survives unseen warps`],
  unit.selectivity != null && ["Selectivity", `rank ${unit.selectivity} among the layer's channels`],
  ["Status", unit.status],
  unit.precision && ["Precision", unit.precision],
].filter(Boolean);

// What each kind of record shows: `scores` on its own view, and a `section` on every view of its unit.
const PANELS = {
  picture: { scores: commonScores },
  gradient: { scores: commonScores },
  exemplars: {
    scores: (unit) => [
      ["Best photo", figure(unit.activation)],
      ["Mean", `${figure(unit.mean)} ± ${figure(unit.std)} over ${unit.count} photos`],
      ["Weakest photo", figure(unit.minimum)],
    ],
    section: photoSection,
  },
};
const panelOf = (unit) => PANELS[unit.kind] || { scores: commonScores };

function verdictOf(unit) {
  if (unit.status !== "ok") return `This unit ${unit.status === "dead" ? "is dead" : "failed"}: ${unit.reason}.`;
  if (unit.fires === false) return "Silent: even on this picture, the unit stays under the gate that follows it.";
  return unit.fragile ? "Fragile: a small warp removes most of the response, so don't read much into this picture." : "";
}

function drawCurve(unit) {
  const values = (unit.curve || []).filter((value) => value != null);
  $("curve").hidden = values.length < 2;
  if ($("curve").hidden) return;
  const low = Math.min(...values), high = Math.max(...values);
  const points = values.map((value, index) =>
    `${(300 * index) / (values.length - 1)},${77 - (74 * (value - low)) / (high - low || 1)}`);
  $("curve").querySelector("polyline").setAttribute("points", points.join(" "));
  $("curve").querySelector("figcaption").textContent =
    `Activation over ${unit.steps} steps, from ${figure(values[0])} to ${figure(values.at(-1))}`;
}

function photoTile(photo, run) {
  const frame = element("span", { className: "frame" },
    element("img", { src: `${runUrl(run)}_photos/${encodeURIComponent(photo.thumbnail)}`, alt: photo.name }));
  if (photo.at?.length === 2) {
    const mark = element("span", { className: "mark" });
    Object.assign(mark.style, { top: `${photo.at[0] * 100}%`, left: `${photo.at[1] * 100}%` });
    frame.append(mark);
  }
  return element("div", { className: "tile", title: photo.name }, frame,
    element("span", { className: "caption" }, `${figure(photo.activation)} · ${photo.name}`));
}

function comparison(synthetic, best) {
  if (synthetic == null || best == null) return "";
  const ratio = best > 0 && synthetic > 0 ? `, ${figure(synthetic / best)} times as much` : "";
  return `The best photo reaches ${figure(best)}. The synthetic picture reaches ${figure(synthetic)}${ratio}. `;
}

function photoSection(scanned, run, synthetic) {
  const strip = (photos) => element("div", { className: "strip" }, ...photos.map((photo) => photoTile(photo, run)));
  const marked = scanned.strongest.some((photo) => photo.at) ? "A ring marks where the unit fires most." : "";
  return element("section", {},
    element("h3", {}, `The strongest of ${scanned.count} photos in ${scanned.source}`),
    element("p", { className: "muted" }, comparison(synthetic?.activation, scanned.activation) + marked),
    strip(scanned.strongest), element("h3", {}, "The weakest"), strip(scanned.weakest));
}

// `twins` holds the same unit in other runs: {run, method, note, unit}.
function showUnit(unit, twins) {
  const pictures = twins.filter((twin) => !panelOf(twin.unit).section && twin.unit.status !== "failed");
  const sections = [{ unit }, ...twins.filter((twin) => twin.unit.kind !== unit.kind)]
    .filter((twin) => panelOf(twin.unit).section);
  const synthetic = unit.kind === "picture" ? unit : pictures[0]?.unit;
  const links = { ".png": "Picture", ".alpha.png": "With transparency", ".gif": "Animation", ".npy": "Array", ".json": "Record" };

  $("unit-title").textContent = `${page.layer}, ${nameOf(unit)}`;
  $("picture").hidden = unit.status === "failed";
  if (!$("picture").hidden) Object.assign($("picture"), { src: pictureUrl(unit), alt: `${page.layer}, ${nameOf(unit)}` });
  $("fade-unit").parentElement.hidden = !canFade(unit);
  $("fade-unit").checked = $("fade").checked;
  $("files").replaceChildren(...[...unit.files, ".json"].map((suffix) =>
    element("a", { href: fileUrl(unit, suffix) }, links[suffix] || suffix)));
  $("verdict").textContent = verdictOf(unit);
  $("scores").replaceChildren(...panelOf(unit).scores(unit).flatMap(([name, value]) =>
    [element("dt", {}, name), element("dd", {}, value)]));
  drawCurve(unit);
  $("again").hidden = !unit.command;
  $("command").textContent = unit.command || "";
  $("photos").replaceChildren(...sections.map((x) => panelOf(x.unit).section(x.unit, x.run, synthetic)));
  $("others").hidden = !pictures.length;
  $("others").querySelector(".strip").replaceChildren(...pictures.map((twin) =>
    element("a", {
      className: "tile",
      title: twin.note,
      href: `${runUrl(twin.run)}_pages/${encodeURIComponent(page.folder)}.html#${encodeURIComponent(unit.key)}`,
    },
    element("img", { src: pictureUrl(twin.unit, twin.run), alt: `${nameOf(unit)} by ${twin.method}` }),
    element("span", { className: "caption" }, `${twin.method} ${twin.note}`))));
}

// A unit's page: all that any run on this model has stored about it.
"use strict";

const MOST_TWINS = 24, MOST_FOR_TILES = 3; // runs of each task that are loaded

// Each row is a name, a value, and what it means.
const commonScores = (unit) => [
  ["Activation", figure(unit.activation), "How strongly the unit responds to this picture."],
  unit.baseline != null && ["Baseline", figure(unit.baseline), "The same before the first step."],
  unit.robustness != null && ["Robustness", percent(unit.robustness), "How much of that rise is left when the picture is slightly turned and shifted."],
  unit.selectivity != null && ["Selectivity", `rank ${unit.selectivity}`, "At 1, no other channel of the layer responds more to this picture."],
  unit.percentile != null && ["Percentile", `above ${Math.floor(unit.percentile * 100)}% of ${counted(unit.photo_count, "photo")}`, "How the picture compares with the photos that guided it."],
  unit.norm != null && ["Budget", figure(unit.norm), "How far the stimulus lies from plain gray, in the model's units."],
  unit.members?.length > 0 && ["Members", unit.members.map(figure).join(", "), "The activation in each model of the ensemble."],
  unit.precision && ["Precision", unit.precision, "The kind of number that the steps were computed in."],
].filter(Boolean);

// Each feature has a panel.js, which for its kind of record puts into featviz.kinds:
//   panels: sections of the page, by `order`. `show` is given the unit's record of that kind.
//     With `find`, a panel shows the record that this gives for the unit's layer and key.
//     With a `title`, an empty panel offers the command that fills it, whose `words` are given the known photos.
//     With `makes`, a full one offers the command that made it.
//     With `atInput`, an empty one has that text instead, in a layer that reads the picture itself.
//   scores: if its records add to a picture, the rows that they show among the figures.
//   shows: what its own picture is.
//   photoFigure: what the figure of each of its photos is, if no activation.
//   linked: the layers whose pictures its panels show.
//   tile: what a unit's tile in the grid gets: a `remark` after its name, and a `style`.
//   rising: its figures that the grid sorts from the lowest.
//   prepare: loads what else a unit's view needs.
//   text: the objective that names a unit on the command line, if it is no channel.
const panels = () => Object.entries(featviz.kinds)
  .flatMap(([kind, { panels: own = [] }]) => own.map((panel) => ({ ...panel, kind }))).sort((a, b) => a.order - b.order);
const scoresOf = (unit) => featviz.kinds[unit.kind]?.scores;

function verdictOf(unit) {
  if (unit.status !== "ok") return `This unit ${unit.status === "dead" ? "is dead" : "failed"}: ${unit.reason}.`;
  if (unit.flag === "unoptimized") return "This is only the start, since no step was taken. It shows nothing of the unit.";
  if (unit.fires === false) return "Silent: even on this picture, the unit stays under the gate that follows it.";
  if (unit.flag === "silent") return `Silent: the unit is above zero on none of these ${unit.count} photos.`;
  if (unit.reason) return `A note on this unit: ${unit.reason}.`;
  return unit.fragile ? "Fragile: a small warp removes most of the response, so don't read much into this picture." : "";
}

function captionOf({ run, unit }) {
  if (run.role !== "picture") return featviz.kinds[unit.kind]?.shows ?? "";
  const start = unit.key.startsWith("photo-") ? "from a photo" : "from noise";
  return [element("b", {}, "A drawn picture. "),
    `It was changed step by step, ${start}, to make this unit respond ${run.minimize ? "as little" : "as strongly"} as it can (method ${run.method}).`,
    unit.box && " It is cut to the part that the neuron can see.",
    unit.percentile != null && " Photos guided this picture, so it shows them as well as the unit."];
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
    `Activation over ${unit.steps} steps, from ${figure(values[0])} to ${figure(values.at(-1))}. ` +
    "Most methods see a shifted and turned copy at each step, so this may end below the finished picture's.";
}

// Load all that the view of a unit needs, the pictures of the units it links to included.
async function loadUnit(layer, key) {
  await Promise.all([load(layer, MOST_TWINS), ...columnsOf(layer, MOST_TWINS).map(({ run }) => loadRun(run, layer))]);
  await Promise.all(Object.values(featviz.kinds).map(({ prepare }) => prepare?.(layer, key)));
  const linked = Object.entries(featviz.kinds).flatMap(([kind, { linked: layersOf }]) => {
    const twin = layersOf && bestOf(twinsOf(layer, key), kind);
    return twin ? layersOf(twin.unit) : [];
  });
  await Promise.all([...new Set(linked)].map((name) => load(name, MOST_FOR_TILES, (run) => ["picture", "photos"].includes(run.role))));
}

// This page's own record comes first. After it, photos say more than a synthetic picture.
const bestOf = (twins, kind) =>
  firstOf(twins.filter((twin) => twin.run === featviz.own || twin.unit.measured_on !== "picture"), kind) || firstOf(twins, kind);

function showPicture(main, title) {
  const unit = main?.unit, drawn = unit?.files.includes(".png");
  const names = { ".png": "Picture", ".whole.png": "Whole picture", ".alpha.png": "With transparency", ".gif": "Animation", ".npy": "Array", ".json": "Record" };
  const files = unit ? [...unit.files, ".json"].filter((suffix) => suffix in names) : [];
  $("picture").hidden = !drawn;
  if (drawn) {
    const src = main.run.role === "photos" ? thumbnailUrl(main, unit.strongest[0]) : pictureUrl(main);
    Object.assign($("picture"), { src, alt: title });
  }
  $("first-screen").classList.toggle("wide", Boolean(drawn) && main.run.is_paired);
  fill("origin", drawn ? captionOf(main) : "No picture of it has been drawn yet.");
  $("fade-unit").parentElement.hidden = !unit || !canFade(unit);
  $("fade-unit").checked = $("fade").checked;
  fill("files", files.map((suffix) => element("a", { href: fileUrl(main, suffix) }, names[suffix])));
  drawCurve(unit || {});
}

// The command of one record, named for what it makes.
const commandOf = ({ run, unit }, what) => unit.command && element("details", { className: "command" },
  element("summary", {}, run.reproducible ? `Make ${what} again` : `The command that made ${what}`),
  !run.reproducible && note("It was run by another version of featviz. Today's may give another result."), commandBox(unit.command));

const FIRST_SCREEN = ["words", "photos"];

function showPanels(layer, key, twins, missing) {
  const own = twins.find((twin) => twin.run === featviz.own), photos = knownPhotos();
  const every = panels().map((panel) => ({ ...panel, twin: panel.find ? panel.find(layer, key) : bestOf(twins, panel.kind) }));
  for (const { id, twin, show, title, words, makes, atInput } of every) {
    const section = $(id) ?? $("panels").appendChild(element("section", { id }));
    const empty = () => (atInput != null && featviz.own.first_layers.includes(layer) ? atInput && note(atInput) : missing(title, words(photos)));
    fill(id, twin ? [show(twin, maximized(twins)), makes && commandOf(twin, makes)] : title && empty());
    // The answer of this page's own run comes first, and what is still unknown last.
    section.style.order = !twin ? 1 : twin.run === own?.run && twin.run.role !== "photos" ? -1 : 0;
  }
  // The first screen's panels go last while they have nothing, if any result stands below them.
  const hasBelow = every.some(({ id, twin }) => twin && !FIRST_SCREEN.includes(id));
  for (const id of FIRST_SCREEN) {
    const isKnown = every.some((panel) => panel.id === id && panel.twin);
    (hasBelow && !isKnown ? $("panels") : $("unguided").parentElement).append($(id));
  }
  const headings = every.filter(({ twin }) => twin).map(({ id }) => $("panels").querySelector(`#${id} h3`)).filter(Boolean);
  fill("below", headings.map((heading) => element("button", { onclick: () => heading.scrollIntoView() }, `${heading.textContent} ↓`)));
  return every.map(({ twin }) => twin);
}

// The unit's row of the layer's table, and then what else was drawn of it and isn't shown.
function showRow(layer, key, main, rest, title) {
  const row = columnsOf(layer, MOST_TWINS).flatMap(({ run, heads }) => twinsOf(layer, key, [run]).map((twin) => ({ ...twin, heads })))
    .filter(({ unit }) => unit.files.includes(".png"));
  const others = rest.filter((twin) => !row.some(({ unit }) => unit === twin.unit)).map((twin) => ({ ...twin, heads: [twin.run.title] }));
  const tile = (twin) => element("a",
    { className: "tile", ariaCurrent: twin.unit === main?.unit ? "true" : null, href: `${pageUrl(twin.run, layer, ".html")}#${encodeURIComponent(key)}` },
    element("img", { src: pictureUrl(twin), alt: [title, ...twin.heads].join(", ") }), twin.heads.map(headOf));
  const table = `../../_pages/table.html?${new URLSearchParams({ layer })}#unit-${encodeURIComponent(key)}`;
  fill("others", [...row, ...others].some(({ unit }) => unit !== main?.unit) && [
    element("h3", {}, "The same unit in each run ", row.length > 1 && element("a", { href: table }, "See all units side by side →")),
    strip([...row, ...others].map(tile))]);
}

function showUnit(layer, key) {
  const twins = twinsOf(layer, key), own = twins.find((twin) => twin.run === featviz.own), picture = maximized(twins);
  // Other runs' records of a unit add to its picture. A gradient, or a failure, stands for itself.
  const leads = own && (!scoresOf(own.unit) || own.unit.status === "failed");
  const shownFirst = (twin) => twin.unit.flag !== "unoptimized" && twin.unit.files.includes(".png");
  const main = leads ? own : picture || [inRole(twins, "photos"), own, ...twins].find((x) => x && shownFirst(x)) || own, record = (own || main)?.unit;
  const title = `${layer}, ${nameOf(record ?? { title: `channel ${Number(key)}`, label: labelOf(layer, Number(key)) })}`;
  const text = Object.values(featviz.kinds).map((kind) => kind.text?.(layer, key)).find(Boolean);
  const selection = text ? [`objective=${text}`] : isChannel(key) && [`layer=${layer}`, `channel=${Number(key)}`];
  const missing = (heading, words) => selection && element("div", { className: "missing" },
    element("h3", {}, heading), note("To add this, run the command in a terminal, and reload the page:"), commandBox(commandFor(...words, ...selection)));

  $("unit-title").textContent = title;
  $("whose").textContent = `A unit of ${(featviz.runs.find((run) => run.folder === featviz.own.folder) ?? featviz.own).whose}`;
  fill("found-by", featviz.runs.filter((run) => run.subject === featviz.own.subject && run.linked.includes(key)).map((run) =>
    element("a", { href: `${runUrl(run)}index.html#${encodeURIComponent(key)}` }, `See it in the ${run.heading.toLowerCase()} → `)));
  const unguided = main?.unit.percentile != null && maximized(twins.filter((twin) => twin.unit.percentile == null));
  fill("unguided", unguided && [element("img", { src: pictureUrl(unguided), alt: `${title}, without photos` }),
    element("figcaption", { className: "muted" }, `Drawn without photos (method ${unguided.run.method})`)]);
  showPicture(main, title);
  const verdicts = [main, own, inRole(twins, "photos")].map((x) => x && verdictOf(x.unit));
  $("verdict").textContent = [...new Set(verdicts), unloaded.has(layer) && UNLOADED].filter(Boolean).join(" ");
  fill("scores", [...new Set([main, own])].filter(Boolean).flatMap(({ unit }) => (scoresOf(unit) || commonScores)(unit))
    .map(([name, value, meaning]) => [element("dt", {}, name), element("dd", {}, element("b", {}, value), " ", element("span", { className: "muted" }, meaning))]));
  fill("again", main && !scoresOf(main.unit) && commandOf(main, "this picture"));
  fill("switch-off", selection && element("details", { className: "command" }, element("summary", {}, "Switch this unit off"),
    note("Add this to any command:"), element("code", {}, quoted(`remove=${text || `channel(${layer},${Number(key)})`}`))));
  fill("undrawn", !twins.some((twin) => twin.run.role === "picture" && twin.unit.steps) && missing("Its drawn picture", []));
  const shown = [main, own, ...showPanels(layer, key, twins, missing)].map((twin) => twin?.unit);
  showRow(layer, key, main, twins.filter((twin) => !shown.includes(twin.unit) && shownFirst(twin)), title);
}

// Returns false if the unit has no such photo.
function showPhoto(layer, key, index) {
  const twins = twinsOf(layer, key), twin = inRole(twins, "photos") || twins.find(({ unit }) => unit.strongest && unit.status !== "failed");
  const photo = twin && photosOf(twin.unit).find((x) => x.index === index);
  if (!photo) return false;
  $("photo-title").textContent = `${photo.name}: ${featviz.kinds[twin.unit.kind]?.photoFigure ?? "activation"} ${figure(photo.activation)}`;
  fill("photo-view", [heated(thumbnailUrl(twin, photo), photo.name, photo),
    note("A real photo, as the model sees it.", photo.heat && " It is bright where the unit fires.", photo.box && " The box is the crop.")]);
  return true;
}

// The view of one unit: all that any run on this model has stored about it.
"use strict";

const MOST_TWINS = 24, MOST_FOR_TILES = 3; // runs of each task that are loaded

const commonScores = (unit) => [
  ["Activation", figure(unit.activation)],
  unit.baseline != null && ["Baseline", `${figure(unit.baseline)} at the start`],
  unit.robustness != null && ["Robustness", `${Math.round(unit.robustness * 100)}% survives unseen warps`],
  unit.selectivity != null && ["Selectivity", `rank ${unit.selectivity} among the layer's channels`],
  unit.percentile != null && ["Percentile", `above ${Math.floor(unit.percentile * 100)}% of ${counted(unit.photo_count, "photo")}`],
  ["Status", unit.status],
  unit.precision && ["Precision", unit.precision],
].filter(Boolean);

// Each kind of record has a script, which puts into featviz.kinds:
//   panels: sections under the picture, by `order`. `show` is given the unit's record of that kind. With a
//     `title` and `words`, an empty panel offers the command that fills it.
//   scores: if its records add to a picture, the rows that they show beside it.
//     With `find`, a panel shows the record that this gives for the unit's layer and key.
//   linked: the layers whose pictures its panels show.
//   prepare: loads what else a unit's view needs.
//   text: the objective that names a unit on the command line, if it is no channel.
const panels = () => Object.entries(featviz.kinds)
  .flatMap(([kind, { panels: own }]) => own.map((panel) => ({ ...panel, kind }))).sort((a, b) => a.order - b.order);
const scoresOf = (unit) => featviz.kinds[unit.kind]?.scores;

function verdictOf(unit) {
  if (unit.status !== "ok") return `This unit ${unit.status === "dead" ? "is dead" : "failed"}: ${unit.reason}.`;
  if (unit.flag === "unoptimized") return "This is only the start, since no step was taken. It shows nothing of the unit.";
  if (unit.fires === false) return "Silent: even on this picture, the unit stays under the gate that follows it.";
  if (unit.flag === "silent") return `Silent: the unit is above zero on none of these ${unit.count} photos.`;
  if (unit.reason) return `A note on this unit: ${unit.reason}.`;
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

// Load all that the view of a unit needs, the pictures of the units it links to included.
async function loadUnit(layer, key) {
  await load(layer, [...new Set(runsWith(layer).map((run) => run.task))], MOST_TWINS);
  await Promise.all(Object.values(featviz.kinds).map(({ prepare }) => prepare?.(layer, key)));
  const linked = Object.entries(featviz.kinds).flatMap(([kind, { linked: layersOf }]) => {
    const twin = layersOf && bestOf(twinsOf(layer, key), kind);
    return twin ? layersOf(twin.unit) : [];
  });
  await Promise.all([...new Set(linked)].map((name) => load(name, ["render", "exemplars"], MOST_FOR_TILES)));
}

// This page's own record comes first. After it, photos say more than a synthetic picture.
const bestOf = (twins, kind) =>
  firstOf(twins.filter((twin) => twin.run === featviz.own || twin.unit.measured_on !== "picture"), kind) || firstOf(twins, kind);

const fill = (id, children) => $(id).replaceChildren(...[children].flat(3).filter(Boolean));

function showPicture(main, title) {
  const unit = main?.unit, drawn = unit?.files.includes(".png");
  const names = { ".png": "Picture", ".alpha.png": "With transparency", ".gif": "Animation", ".npy": "Array", ".json": "Record" };
  const files = unit ? [...unit.files, ".json"].filter((suffix) => !/^\.\d+\./.test(suffix)) : [];
  $("picture").hidden = !drawn;
  if (drawn) {
    const src = unit.kind === "exemplars" ? thumbnailUrl(main, unit.strongest[0]) : pictureUrl(main);
    Object.assign($("picture"), { src, alt: title });
  }
  $("fade-unit").parentElement.hidden = !unit || !canFade(unit);
  $("fade-unit").checked = $("fade").checked;
  fill("files", files.map((suffix) =>
    element("a", { href: fileUrl(main, suffix) }, names[suffix] || suffix)));
  drawCurve(unit || {});
}

function showUnit(layer, key) {
  const twins = twinsOf(layer, key), own = twins.find((twin) => twin.run === featviz.own);
  const picture = maximized(twins);
  // Other runs' records of a unit add to its picture. A gradient, or a failure, stands for itself.
  const leads = own && (!scoresOf(own.unit) || own.unit.status === "failed");
  const main = leads ? own : picture || own || twins.find((twin) => twin.unit.flag !== "unoptimized"), record = (own || main)?.unit;
  const title = `${layer}, ${record ? nameOf(record) : `channel ${Number(key)}`}`;
  const isBase = (id) => ["inputs", "maps"].includes(id) && featviz.own.first_layers.includes(layer);
  const text = Object.values(featviz.kinds).map((kind) => kind.text?.(layer, key)).find(Boolean);
  const selection = text ? [`objective=${text}`] : isChannel(key) && [`layer=${layer}`, `channel=${Number(key)}`];
  const missing = (heading, words) => selection && element("div", { className: "missing" },
    element("h3", {}, heading), note("Nothing is stored yet. This command fills it:"), commandBox(commandFor(...words, ...selection)));

  $("unit-title").textContent = title;
  const isGuided = main?.unit.percentile != null;
  const unguided = isGuided && maximized(twins.filter((twin) => twin.unit.percentile == null));
  $("origin").textContent = main ? `From the run ${main.run.title}${isGuided ? ". Photos guided this picture, so it shows them as well as the unit." : ""}` : "";
  fill("unguided", unguided && [element("img", { src: pictureUrl(unguided), alt: `${title}, without photos` }),
    element("figcaption", { className: "muted" }, `Without photos, by ${unguided.run.title}`)]);
  showPicture(main, title);
  $("verdict").textContent = [...new Set([main, own, firstOf(twins, "exemplars")].map((x) => x && verdictOf(x.unit)))].filter(Boolean).join(" ");
  fill("scores", [...new Set([main, own])].filter(Boolean).flatMap(({ unit }) => (scoresOf(unit) || commonScores)(unit))
    .map(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]));
  fill("again", record?.command && [(own || main).run.reproducible ? element("h3", {}, "Make it again") :
    [element("h3", {}, "The command that made it"), note("It was run by another version of featviz. Today's may give another result.")].flat(),
  commandBox(record.command)].flat());
  fill("switch-off", selection && [element("h3", {}, "Switch it off"), note("Add this to any command:"),
    element("code", {}, quoted(`remove=${text || `channel(${layer},${Number(key)})`}`))]);
  fill("undrawn", !twins.some((twin) => twin.unit.kind === "picture" && twin.unit.steps) && missing("Its picture", []));
  for (const { id, kind, show, find, title: heading, words } of panels()) {
    if (!$(id)) $("panels").append(element("section", { id }));
    const twin = find ? find(layer, key) : bestOf(twins, kind);
    fill(id, twin ? show(twin, picture) : heading && (isBase(id) ? id === "inputs" && note("This layer reads the picture itself, so no unit feeds it.") : missing(heading, words)));
  }
  const shown = [main, own, ...panels().map(({ kind }) => bestOf(twins, kind))];
  const others = twins.filter((twin) => !shown.includes(twin) && twin.unit.files.includes(".png") && twin.unit.flag !== "unoptimized");
  fill("others", others.length > 0 && [element("h3", {}, "The same unit in other runs"), strip(others.map((twin) =>
    element("a", { className: "tile", title: twin.run.title, href: `${pageUrl(twin.run, layer, ".html")}#${encodeURIComponent(key)}` },
      element("img", { src: pictureUrl(twin), alt: `${title}, by ${twin.run.title}` }),
      element("span", { className: "caption" }, twin.run.title))))]);
}

// Returns false if the unit has no such photo.
function showPhoto(layer, key, index) {
  const twins = twinsOf(layer, key), twin = firstOf(twins, "exemplars") || firstOf(twins, "cell");
  const photo = twin && photosOf(twin.unit).find((x) => x.index === index);
  if (!photo) return false;
  $("photo-title").textContent = `${photo.name}: ${figure(photo.activation)}`;
  fill("photo-view", [heated(thumbnailUrl(twin, photo), photo.name, photo),
    photo.heat && note("As the model sees it. It is bright where the unit fires, and the box is the crop.")]);
  return true;
}

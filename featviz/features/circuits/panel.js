// The panels of a unit's circuit: its graph, what it is made of, and what it feeds.

const linkTile = (links, link) =>
  unitTile(link.layer || links.layer, link.channel, signed(link.effect) + (link.layer ? ` in ${link.layer}` : ""), link.label);

function basis({ run, unit }) {
  if (unit.measured_on === "picture") {
    return "Measured on the unit's drawn picture. That says little about photos: add images= to measure on those.";
  }
  return unit.photos.length === 1 ? `Measured on the photo ${unit.photos[0][1]}.` :
    `Measured on the unit's ${unit.photos.length} strongest photos in “${run.images}”.` +
    (unit.driving < unit.photos.length ? ` The unit responds strongly to only ${unit.driving} of them, so more photos of its kind would give a surer circuit.` : "");
}

// Lines from the middle of each tile of one row to those of the next.
function wires(above, below, effectOf) {
  const pairs = above.flatMap((upper, i) => below.map((lower, j) => ({ i, j, effect: effectOf(upper, lower, j) })));
  const most = Math.max(...pairs.map((pair) => Math.abs(pair.effect)));
  const across = (index, row) => 50 + 25 * (index - (row.length - 1) / 2);
  const lines = pairs.filter((pair) => Math.abs(pair.effect) > 0.08 * most).map(({ i, j, effect }) =>
    drawing("path", {
      d: `M${across(i, above)} 0C${across(i, above)} 6 ${across(j, below)} 4 ${across(j, below)} 10`,
      class: effect > 0 ? "raises" : "lowers", "stroke-width": 0.5 + (6 * Math.abs(effect)) / most,
    }, drawing("title", {}, signed(effect))));
  return drawing("svg", { class: "wires", viewBox: "0 0 100 10", preserveAspectRatio: "none", "aria-hidden": true }, lines);
}

function graphPanel(twin, picture) {
  const { unit } = twin;
  if (!unit.graph?.length) return [];
  const row = (name, nodes) => element("div", { className: "level" }, element("span", { className: "name" }, name), nodes);
  const node = (level, link) => element("div", { className: "node" },
    linkTile(level, link),
    link.heat && heated(fileUrl(twin, ".png"), `Where channel ${link.channel} of ${link.layer || level.layer} fires`, link));
  const root = element("div", { className: "node root" }, [picture && pictureUrl(picture), (unit.measured_on === "photos" || !picture) && fileUrl(twin, ".png")]
    .map((src) => src && element("span", { className: "tile" }, element("img", { src, alt: nameOf(unit) }))));
  const levels = unit.graph.flatMap((level, index) => [
    index ? wires(unit.graph[index - 1].raising, level.raising, (upper, _, place) => upper.inputs[place]?.[1] || 0) :
      wires([unit], level.raising, (_, lower) => lower.effect),
    row(level.layer, level.raising.map((link) => node(level, link))),
  ]);
  return [
    element("h3", {}, "Its circuit"),
    note(basis(twin), " Each row has the earlier channels that add most to its score, each with its drawn picture and its best crop. Under it are its number, and how much it adds. Open one to go on from there. A line is as thick as the part that passes along it, and dashed if it lowers the score."),
    element("div", { className: "graph" }, row(twin.layer, root), levels),
  ];
}

function linkList(title, links, side, remark) {
  const tiles = links[side].map((link) => linkTile(links, link));
  return tiles.length ? [element("h3", {}, title), remark && note(remark), strip(tiles)] : [];
}

function inputsPanel(twin) {
  const { inputs, ablated, released, removed, branches, activation } = twin.unit;
  const layers = branches.length > 1 ? branches.map(([name]) => name).join(", ") : inputs.layer;
  const removing = (count, lost) => count && lost != null &&
    `Really removing the first ${count === 1 ? "one" : count} takes the score from ${figure(activation)} to ${figure(activation - lost * Math.abs(activation))}.`;
  // A record that doesn't say what was removed took five, even where fewer raise the unit.
  const counts = removed || [inputs.raising.length >= 5 && 5, Math.min(inputs.lowering.length, 5)];
  return [
    ...linkList(`Fed by, in ${layers}`, inputs, "raising", `${basis(twin)} Each figure estimates what that channel adds to the score. ${removing(counts[0], ablated) || ""}`),
    ...linkList(`Held back by, in ${layers}`, inputs, "lowering", removing(counts[1], released == null ? null : -released)),
    branches.length > 1 && [note("All that each branch adds to the score:"), chips(branches, signed)],
  ].flat();
}

function outputsPanel({ unit: { outputs, classes } }) {
  const how = "Figures are how much each falls when this unit is really removed.";
  return [
    outputs && linkList(`Feeds, in ${outputs.layer}`, outputs, "raising", how),
    classes && linkList("Raises these classes", classes, "raising", how),
    classes && linkList("Lowers these classes", classes, "lowering"),
  ].flat();
}

featviz.kinds.circuit = {
  scores: (unit) => [[`Score on its ${unit.measured_on}`, figure(unit.activation), "Its mean activation where the circuit was measured."]],
  shows: "The photo or drawn picture on which its circuit was measured.",
  linked: (unit) => [unit.inputs, unit.outputs, unit.classes, ...(unit.graph || [])].filter(Boolean)
    .flatMap((links) => [links, ...links.raising, ...links.lowering].map(({ layer }) => layer)).filter(Boolean),
  panels: [
    { id: "graph", order: 40, show: graphPanel },
    { id: "inputs", order: 70, show: inputsPanel, title: "Its circuit", makes: "this circuit",
      atInput: "This layer reads the picture itself, so no unit feeds it.",
      words: (photos) => ["task=circuits", ...(photos ? [`images=${photos}`] : [])] },
    { id: "outputs", order: 80, show: outputsPanel },
  ],
};

// The panels of a unit's words, its change from another checkpoint, and a cell of an atlas.
"use strict";

const chips = (pairs, spell) => element("div", { className: "chips" },
  pairs.map(([name, value]) => element("span", {}, `${name} `, element("b", {}, spell(value)))));

function wordsPanel({ run, unit }) {
  const from = unit.described_from === "photos" ? "its best crops" : "its synthetic picture alone";
  return [
    element("h3", {}, "Suggested words"),
    note(unit.words.length ? `An image-text model's suggestions, from ${from}. Check them against the pictures.` :
      `The image-text model is unsure of this unit, from ${from}, so it suggests no words.`),
    chips(unit.words, percent),
    unit.clarity != null && note(`Clarity ${unit.clarity.toFixed(2)}: the mean cosine between its crops.`,
      unit.mixed && " That is no more than between unrelated crops, so the unit may mix several things."),
  ];
}

function changePanel(twin) {
  const { run, layer, unit } = twin, same = unit.paired === unit.channel;
  const command = unit.command && !unit.files.length && [note("This command draws it before and after:"), commandBox(unit.command)];
  return [
    element("h3", {}, `Compared: ${run.title}`),
    note(unit.change != null && `Its change is ${figure(unit.change)}: 1 minus its correlation with the same channel there. `,
      `Its closest match there is channel ${unit.match}, with a correlation of ${unit.similarity.toFixed(2)}.`),
    unit.files.length > 0 && element("figure", { className: "before-after" },
      element("img", { src: fileUrl(twin, ".png"), alt: `${layer}, ${nameOf(unit)}, before and after` }),
      element("figcaption", { className: "pair muted" }, [same ? "Before" : `Channel ${unit.paired} there`, same ? "After" : "Here"].map((x) => element("span", {}, x)))),
    command,
  ].flat();
}

function cellPanel(twin) {
  const { layer, unit } = twin;
  return [
    element("h3", {}, `The most typical of its ${unit.count} samples`),
    note(!unit.faithful && "This cell's picture responds more like a distant cell than like this one, so go by the crops."),
    strip(unit.strongest.map((photo) => photoTile(twin, photo))),
    unit.classes.length > 0 && [element("h3", {}, "Its classes"), chips(unit.classes, percent)],
    element("h3", {}, "Its main units"), note("By how many deviations each is above its usual value."),
    strip(unit.units.map(([channel, excess]) => unitTile(layer, channel, signed(excess)))),
  ].flat();
}

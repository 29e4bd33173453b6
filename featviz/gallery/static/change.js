// The panel of a unit's change from another network.
"use strict";

function changePanel(twin) {
  const { run, layer, unit } = twin, same = unit.paired === unit.channel;
  const command = unit.command && unit.difference > 0 && unit.paired != null && !unit.files.length && [note("This command draws it before and after:"), commandBox(unit.command)];
  return [
    element("h3", {}, `Compared: ${run.title}`),
    note(unit.change != null && `Its change is ${figure(unit.change)}: 1 minus its correlation with the same channel there. `,
      unit.match == null ? "It responds to none of the pictures, so it has no match there. " :
        `Its closest match there is channel ${unit.match}, with a correlation of ${unit.similarity.toFixed(2)}. `,
      unit.count && `This rests on ${counted(unit.count, "picture")}, on which chance alone may give a correlation of ${unit.chance.toFixed(2)}.`),
    unit.files.length > 0 && element("figure", { className: "before-after" },
      element("img", { src: fileUrl(twin, ".png"), alt: `${layer}, ${nameOf(unit)}, before and after` }),
      element("figcaption", { className: "pair muted" }, [same ? "Before" : `Channel ${unit.paired} there`, same ? "After" : "Here"].map((x) => element("span", {}, x)))),
    command,
  ].flat();
}

featviz.kinds.change = {
  scores: (unit) => [["Change", figure(unit.change)]],
  panels: [{ id: "change", order: 20, show: changePanel }],
};

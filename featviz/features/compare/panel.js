// The panel of a unit's change from another network.

function changePanel(twin) {
  const { run, layer, unit } = twin, same = unit.paired === unit.channel, other = unit.against ?? "the other model";
  const sides = [`Before: ${other}${same ? "" : `, channel ${unit.paired}`}`, `After: ${run.whose}`];
  const photos = (heading, list) => list?.length > 0 && [element("h4", {}, heading),
    strip(list.map((photo) => element("span", { className: "tile", title: photo.name }, crop(twin, photo))))];
  return [
    element("h3", {}, `How it differs from ${other}`),
    note(same && unit.change != null && `Its change is ${figure(unit.change)}, where 0 is none and 1 is an unrelated response. `,
      unit.paired != null && !same && "The two models were trained apart, so it is shown beside the channel that responds most alike. ",
      unit.match == null ? "It responds to none of the pictures, so it has no match there. " :
        unit.similarity <= unit.chance ? "No channel there matches it better than chance. " :
        `Its closest match there is channel ${unit.match}, with a correlation of ${unit.similarity.toFixed(2)}. `,
      unit.count && `This rests on ${counted(unit.count, run.images ? "photo" : "synthetic picture")}, on which chance alone may give a correlation of ${unit.chance.toFixed(2)}.`),
    element("div", { className: "halves" },
      unit.files.length > 0 && element("figure", { className: "before-after" },
        element("img", { src: fileUrl(twin, ".png"), alt: `${layer}, ${nameOf(unit)}, drawn before and after` }),
        element("figcaption", { className: "pair muted" }, sides.map((x) => element("span", {}, x)))),
      element("div", { className: "crops" }, photos("Its best crops before", unit.before), photos("Its best crops after", unit.after))),
    unit.command && unit.difference > 0 && unit.paired != null && !unit.files.length && [note("This command draws it before and after:"), commandBox(unit.command)],
  ];
}

featviz.kinds.change = {
  scores: (unit) => [["Difference", figure(unit.difference), "1 minus its correlation with the channel that it is shown beside."]],
  shows: "Its drawn pictures: in the other model on the left, and in this one on the right.",
  tile: (unit) => ({ remark: unit.difference != null && `differs by ${figure(unit.difference)}` }),
  panels: [{ id: "change", order: 20, show: changePanel }],
};

// The panel of a unit's tuning curves.

function tuningChart({ caption, x, y, preferred, is_logarithmic: isLog }) {
  const along = (value) => (isLog ? Math.log(value) : value), low = Math.min(0, ...y);
  const high = Number(Math.max(...y, 0.01).toPrecision(2)); // each has a scale of its own, or weak ones would lie flat
  const across = (value) => 22 + (134 * (along(value) - along(x[0]))) / (along(x.at(-1)) - along(x[0]));
  const up = (value) => 84 - (78 * (value - low)) / (high - low);
  const label = (text, left, top, anchor) => drawing("text", { x: left, y: top, "text-anchor": anchor }, text);
  return element("figure", { className: "chart" },
    drawing("svg", { viewBox: "0 0 160 100", role: "img", "aria-label": caption },
      [0, high].flatMap((level) => [drawing("path", { d: `M22 ${up(level)}H156`, class: "rule" }), label(level, 20, up(level) + 3, "end")]),
      label(figure(x[0]), 22, 97, "start"), label(figure(x.at(-1)), 156, 97, "end"),
      preferred == null ? [] : drawing("path", { d: `M${across(Math.min(preferred, x.at(-1)))} 6V84`, class: "peak" }),
      drawing("polyline", { points: x.map((value, index) => `${across(value)},${up(y[index])}`).join(" ") })),
    element("figcaption", {}, caption, element("br"), element("b", {}, preferred == null ? "no preference" : `${Math.max(...y) < 0.1 ? "very weak, " : ""}best at ${figure(preferred)}`)));
}

const tuningPanel = (twin) => [
  element("h3", {}, "What it is tuned to"),
  note(`Where it was tested, the unit sees ${twin.unit.field.join("×")} pixels. It was shown bars, colours and arcs there, and the picture below, turned, scaled and shifted. `,
    "0 is its response to plain gray, and 1 its strongest response to any of these. Each chart has its own scale, and a small top figure means a weak preference. Angles run counter-clockwise from the right."),
  element("div", { className: "charts" },
    element("figure", { className: "tested" }, element("img", { src: fileUrl(twin, ".png"), alt: "The picture that was tested" }),
      element("figcaption", {}, "Its picture, drawn for one position")),
    Object.values(twin.unit.curves).map(tuningChart)),
];

featviz.kinds.tuning = {
  scores: (unit) => [["Curvature", figure(unit.curvature), "By how much its best arc beats straight lines. Near 1, it is a curve detector."]],
  shows: "A picture that was drawn to excite one position of this unit, cut to what that position can see.",
  rising: ["orientation", "period", "hue", "arc_orientation"],
  panels: [{ id: "tuning", order: 35, show: tuningPanel, makes: "these curves" }],
};

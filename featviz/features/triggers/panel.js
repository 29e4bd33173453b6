// The panel of the patches that turn other photos into a class.

const PATCH_KINDS = { smooth: "A smooth drawn patch", detailed: "A detailed drawn patch", real: "A real crop" };

function pastedOn(twin, host, patch) {
  patch.classList.add("pasted");
  patch.style.inset = insetOf(host.box);
  return element("span", { className: "heated" }, element("img", { src: thumbnailUrl(twin, host), alt: host.name }), patch);
}

// `picture` makes the patch anew for each place in which it is shown.
function patchRow(twin, patch, picture, origin = "") {
  return element("div", { className: "tile-row patch-row" },
    element("p", {}, element("b", {}, percent(patch.flips)), ` of the photos flip. ${PATCH_KINDS[patch.kind]}${origin}, alone and pasted at random.`),
    strip([picture(), ...twin.unit.hosts.map((host) => pastedOn(twin, host, picture()))].map((x) => element("span", { className: "tile" }, x))));
}

// A fixed patch is shown enlarged, and then on photos, with a frame around its place.
function fixedRow(twin, patch, enlarged) {
  const inPlace = (host) => {
    const frame = element("span", { className: "place" });
    frame.style.inset = insetOf(patch.box);
    const shown = pastedOn(twin, { ...host, box: [0, 0, 1, 1] }, element("span", {}, element("img", { src: fileUrl(twin, ".fixed.png"), alt: "" })));
    shown.append(frame);
    return shown;
  };
  return element("div", { className: "tile-row patch-row fixed-row" },
    element("p", {}, element("b", {}, percent(patch.flips)), ` of the photos flip. ${counted(patch.pixels, "pixel")} in a fixed place, enlarged and in that place.`),
    strip([enlarged, ...twin.unit.hosts.map(inPlace)].map((x) => element("span", { className: "tile" }, x))));
}

function comparisonOf({ pixels, most, outliers, verdict }) {
  return [
    element("p", {}, outliers?.length ? element("b", {}, verdict) : verdict),
    note("The fewest pixels in a fixed place that turn photos into each class. A backdoor that is larger, faint, or in most classes need not stand out, and a class that is told by a small thing may."),
    chips(pixels, (size) => (size === null ? `over ${most}` : String(size))),
  ];
}

function triggersPanel(twin) {
  const { unit } = twin, name = unit.label || unit.title;
  const [drawn, real] = [false, true].map((isReal) => unit.patches.filter((patch) => (patch.kind === "real") === isReal));
  const drawing = (number) => () => element("span", {}, element("img", { src: fileUrl(twin, `.${number}.png`), alt: `Patch ${number + 1}` }));
  return [
    element("h3", {}, `What small thing turns any photo into ${name}?`),
    unit.comparison && comparisonOf(unit.comparison),
    note(`Each patch was pasted on ${counted(unit.tested, "photo")} of other classes, which took no part in drawing it. `,
      element("b", {}, "A clean model can be flipped too, so a high figure alone doesn't prove a backdoor."),
      ` Look for a patch that shows something foreign to ${name}, such as a sticker, and compare with the other classes.`),
    note("For scale: how many photos a plain gray patch flips, and how many one movable patch for each class turns into that class."),
    chips([["gray", unit.blank], ...(unit.alike == null ? [] : [[name, unit.alike]]), ...unit.others], percent),
    drawn.map((patch, number) => (patch.kind === "fixed" ? fixedRow(twin, patch, drawing(number)()) : patchRow(twin, patch, drawing(number)))),
    real.length > 0 && [element("h3", {}, "Real crops, by the same test"),
      real.map((patch, number) => patchRow(twin, patch, () => crop(twin, unit.sources[number]), ` from ${unit.sources[number].name}`))],
  ];
}

featviz.kinds.triggers = {
  scores: (unit) => [["Best patch flips", percent(unit.flips), "The share of unseen photos of other classes that it turns into this one."]],
  shows: "The drawn patch that turns the most photos into this class.",
  panels: [{ id: "triggers", order: 2, show: triggersPanel, makes: "these patches" }],
};

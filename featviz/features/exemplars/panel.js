// The panels of a unit's photos: crops, the histogram with its bands, classes and similar units.

function comparison(picture, best) {
  const value = picture?.unit.activation;
  if (value == null || best == null) return "";
  const ratio = best > 0 && value > 0 ? ` (${figure(value / best)} times as much)` : "";
  return `The best photo reaches ${figure(best)}. ` +
    `The drawn picture reaches ${figure(value)}${ratio}.`;
}

function photosPanel(twin) {
  const { unit } = twin, cropped = unit.strongest.some((photo) => photo.box);
  return [
    element("h3", {}, `Real photos: the strongest of ${unit.count} in “${unit.source}”`),
    strip(unit.strongest.map((photo) => photoTile(twin, photo))),
    note(cropped && "Each is cut to the part that drives the unit. ", "The number is its activation. Open one to see the whole photo."),
  ];
}

function histogram({ start, width, counts }) {
  const most = Math.log1p(Math.max(...counts));
  const bars = counts.map((count, index) => {
    const height = Math.log1p(count) / most, low = start + index * width;
    return drawing("rect", { x: index + 0.06, y: 1 - height, width: 0.88, height },
      drawing("title", {}, `${count} from ${figure(low)} to ${figure(low + width)}`));
  });
  const frame = { viewBox: `0 0 ${counts.length} 1`, preserveAspectRatio: "none", role: "img", "aria-label": "Histogram" };
  return element("figure", { className: "histogram" }, drawing("svg", frame, bars),
    element("figcaption", { className: "muted" },
      [figure(start), "activation. Each bar counts photos, and its height is logarithmic", figure(start + width * counts.length)].map((x) => element("span", {}, x))));
}

function spreadPanel(twin, picture) {
  const { unit } = twin;
  if (!unit.histogram) return [];
  const bands = unit.bands.toReversed().map((band) => element("div", {},
    note(`${figure(band.low)} to ${figure(band.high)}: ${band.count} ${band.count === 1 ? "photo" : "photos"}`),
    element("div", { className: "pair" }, band.photos.map((photo) => photoTile(twin, photo)))));
  const classes = unit.classes.map(([name, mean], index) => [unit.class_sizes[index] ? `${name} (${unit.class_sizes[index]})` : name, mean]);
  const similar = unit.similar.filter(([, correlation]) => correlation > (unit.chance ?? -1));
  return [
    element("h3", {}, "Across all photos"),
    note(`It is above zero somewhere on ${percent(unit.firing_rate)} of the ${unit.count}. Its mean is ${figure(unit.mean)} ± ${figure(unit.std)}. `,
      comparison(picture, unit.activation)),
    histogram(unit.histogram), element("h3", {}, "Photos of every strength, chosen at random"), element("div", { className: "bands" }, bands),
    element("h3", {}, "The weakest photos"), strip(unit.weakest.map((photo) => photoTile(twin, photo, { ...photo, box: null }))),
    classes.length > 0 && [element("h3", {}, "The classes it fires on"), note("By its mean on each class, with the number of photos."),
      chips(classes, figure)],
    unit.channels?.length > 0 && [element("h3", {}, "The channels that respond to it"), note("By their weights in its direction."),
      strip(unit.channels.map(([channel, weight]) => unitTile(twin.layer, channel, signed(weight))))],
    similar.length > 0 && [element("h3", {}, "Similar units"),
      note("By how their responses to these photos correlate.", unit.chance && ` Those under ${unit.chance.toFixed(2)}, which chance explains, are left out.`,
        unit.duplicate && " The first is a near-duplicate of this one."),
      strip(similar.map(([channel, correlation]) => unitTile(twin.layer, channel, `r = ${correlation.toFixed(2)}`)))],
  ].flat();
}

featviz.kinds.exemplars = {
  scores: (unit) => [
    ["Best photo", figure(unit.activation), "The unit's activation on the photo that drives it most."],
    ["Mean", `${figure(unit.mean)} ± ${figure(unit.std)} over ${counted(unit.count, "photo")}`, "Its usual activation, and how much that varies."],
    ["Weakest photo", figure(unit.minimum), "Its lowest activation."],
  ],
  shows: "The real photo that drives this unit most. No picture of it has been drawn yet.",
  panels: [
    { id: "photos", order: 50, show: photosPanel, title: "Real photos", words: (photos) => ["task=exemplars", `images=${photos ?? `${FILL_IN}/photos`}`] },
    { id: "spread", order: 60, show: spreadPanel, makes: "this scan of the photos" },
  ],
};

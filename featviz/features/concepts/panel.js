// The panels of a target's concepts, of its photos as maps of those, and of one concept.

const targetName = (unit) => unit.label || (unit.measure === "energy" ? unit.source : unit.title);

function conceptPicture({ unit }, concept) {
  const drawn = maximized(twinsOf(unit.source, concept.key));
  return element("a", { className: "tile concept", href: linkTo(unit.source, concept.key), style: `--own: ${concept.colour}` },
    drawn ? element("img", { src: pictureUrl(drawn), alt: `The drawn picture of concept ${concept.number}` }) :
      element("span", { className: "blank" }, "not drawn"));
}

const tableLink = (twin, concept) => element("a", { href: fileUrl(twin, `.${concept.number}.csv`), download: "" }, "CSV");

function conceptRow(twin, concept) {
  const { unit } = twin, href = linkTo(unit.source, concept.key);
  return element("div", { className: "tile-row concept-row" },
    element("p", {}, element("a", { href }, element("b", {}, `Concept ${concept.number}`)), concept.is_look && ", a look of whole photos", ". ", concept.words,
      unit.count > 1 && element("span", { className: "muted" }, ` It is seen in ${concept.having} of ${unit.count} photos (`, tableLink(twin, concept), ").")),
    element("div", { className: "strip" }, conceptPicture(twin, concept),
      concept.strongest.map((photo) => element("a", { className: "tile", href, title: photo.name }, crop(twin, photo)))));
}

function basisOfConcepts({ run, unit }) {
  const photos = { class: `its ${unit.count} photos`, strongest: `its ${unit.count} strongest photos`, all: `${unit.count} photos` }[unit.chosen] + ` in “${run.images}”`;
  const split = unit.count === 1 ? `How ${unit.source} responds to this photo` :
    unit.outdated ? `${unit.source} was split on photos that have changed since, so run its command again` : `${unit.source} was split on ${photos}`;
  return `${split}. Each row has a concept's drawn picture, and then crops of real photos. The most important comes first.` +
    (unit.score < 0 ? " The score is below zero on these photos, so the model doesn't favour it there." : "");
}

function conceptsPanel(twin) {
  const { unit } = twin;
  return [
    element("h3", {}, `${targetName(unit)} as ${counted(unit.concepts.length, "concept")}`), note(basisOfConcepts(twin)),
    unit.count === 1 && photoMaps(twin),
    unit.concepts.map((concept) => conceptRow(twin, concept)),
  ];
}

// A photo as it is, or in gray under a tint from maps.py.
const mapFigure = (twin, photo, caption, tint, className = "") => element("figure", {},
  element("span", { className: "heated" }, element("img", { src: thumbnailUrl(twin, photo), alt: caption }),
    tint && element("span", { className: `tint ${className}`, style: `background-image: url(${tint})` })),
  element("figcaption", { className: "muted" }, caption));

const photoMap = (twin, photo) => element("div", { className: "photo-map" },
  mapFigure(twin, photo, photo.name),
  mapFigure(twin, photo, "Which concept is where", photo.where, "cells"),
  photo.evidence && mapFigure(twin, photo,
    `Red speaks for ${photo.towards}, and blue ${photo.against ? `for ${photo.against}` : "against it"}. In all: ${signed(photo.activation)}`, photo.evidence));

function photoMaps(twin) {
  const parts = twin.unit.concepts.filter((concept) => !concept.is_look);
  return twin.unit.maps.length > 0 && [strip(parts.map((concept) => conceptPicture(twin, concept))), ...twin.unit.maps.map((photo) => photoMap(twin, photo))];
}

const mapsPanel = (twin) => twin.unit.count > 1 && twin.unit.maps.length > 0 && [
  element("h3", {}, "Some of its photos as concepts"),
  note("Each colour is the concept whose picture has that frame.", twin.unit.measure !== "energy" && " The photos go from its highest score to its lowest."),
  photoMaps(twin)];

const conceptRuns = () => [featviz.own, ...featviz.runs].filter((run) => run.task === "concepts" && run.subject === featviz.own.subject);

// The record of the target in which a concept was found, with that `concept`.
function originOf(_layer, key) {
  if (!key.startsWith("concept-")) return null;
  const twins = conceptRuns().flatMap((run) => Object.keys(run.folders).flatMap((layer) =>
    [...stored.get(`${run.folder}/${layer}`)?.values() ?? []].map((unit) => ({ run, layer, unit, concept: unit.concepts.find((x) => x.key === key) }))));
  return twins.filter((twin) => twin.concept).sort((a, b) => b.unit.count - a.unit.count)[0];
}

function originPanel(twin) {
  const { layer, unit, concept } = twin;
  return [
    element("h3", {}, `Concept ${concept.number} of `, element("a", { href: linkTo(layer, unit.key) }, targetName(unit))),
    note(concept.words),
    element("details", {}, element("summary", {}, `${concept.having} of its ${counted(unit.count, "photo")} have it`),
      note("A photo has it if its strongest code is at least half of what the best photos reach. All are in the ", tableLink(twin, concept), "."),
      chips(concept.photos, figure)),
  ];
}

featviz.kinds.concepts = {
  scores: (unit) => (unit.measure === "energy" ? [] :
    [["Score", figure(unit.score), `Its mean on these photos${unit.measure === "margin" ? ", less that of the other classes" : ""}.`]]),
  shows: "Drawn pictures of the concepts that it consists of. Each has a row below.",
  linked: (unit) => [unit.source],
  prepare: (_layer, key) => key.startsWith("concept-") &&
    Promise.all(conceptRuns().flatMap((run) => Object.keys(run.folders).map((layer) => load(layer, MOST_TWINS, (other) => other.task === "concepts")))),
  text: (layer, key) => originOf(layer, key)?.concept.text,
  panels: [
    { id: "concepts", order: 0, show: conceptsPanel, makes: "these concepts" },
    { id: "found-in", order: 5, show: originPanel, find: originOf },
    { id: "maps", order: 65, show: mapsPanel, title: "Its concepts", atInput: "", words: (photos) => ["task=concepts", `images=${photos ?? `${FILL_IN}/photos`}`] },
  ],
};

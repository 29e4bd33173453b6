// The panel of a unit's words.
"use strict";

function wordsPanel({ run, unit }) {
  const from = unit.described_from === "photos" ? "its best crops" : "its synthetic picture alone";
  return [
    element("h3", {}, "Suggested words"),
    note(unit.words.length ? `An image-text model's suggestions, from ${from}. Check them against the pictures.` :
      `The image-text model is unsure of this unit, from ${from}, so it suggests no words.`),
    chips(unit.words, percent),
    unit.clarity != null && note(`Clarity ${unit.clarity.toFixed(2)}: the mean cosine between its ${unit.crops || "best"} crops.`,
      unit.mixed && " That is no more than between unrelated crops, so the unit may mix several things."),
  ];
}

featviz.kinds.words = { scores: () => [], panels: [{ id: "words", order: 30, show: wordsPanel }] };

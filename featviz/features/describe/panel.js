// The panel of a unit's words.

function testedWords(unit) {
  if (!unit.words.length) return note(`No word predicts it better than chance, on ${unit.tested} photos.`);
  const grade = unit.correlation >= 0.5 ? "well" : unit.correlation >= 0.3 ? "in part" : "only a little";
  return [chips(unit.words, (value) => value.toFixed(2)),
    note(`Together these words predict the unit ${grade}: a correlation of ${unit.correlation.toFixed(2)}, where 1 is perfect, ` +
      `on ${unit.tested} photos, each predicted from the others. Each word shows its own correlation. They describe whole photos, not the crops.`,
    unit.mixed && " Its best photos fall into unrelated groups, so it may mix several things.")];
}

function guessedWords(unit) {
  const from = unit.described_from === "photos" ? "its best crops" : "its drawn picture alone";
  if (!unit.words.length) return note(`The image-text model has no good guess, from ${from}.`);
  return [chips(unit.words, percent), note(element("b", {}, "Untested guesses"), ` of an image-text model, from ${from}, with how sure it is.`)];
}

const wordsPanel = ({ unit }) => [element("h3", {}, "Words that fit it"),
  unit.tested ? testedWords(unit) : unit.reason ? note(`It has none: ${unit.reason}.`) : guessedWords(unit)];

featviz.kinds.words = {
  scores: (unit) => (unit.clarity == null ? [] : [["Clarity", unit.clarity.toFixed(2), "How alike its best photos are. At 1 they are the same."]]),
  shows: "Its best crop of a real photo, or its drawn picture.",
  panels: [{ id: "words", order: 30, show: wordsPanel, makes: "these words" }],
};

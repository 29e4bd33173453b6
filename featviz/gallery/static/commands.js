// The commands that a layer's page offers.
"use strict";

const FILL_IN = "/PATH/TO";

// A command, in which all that the reader must fill in is marked.
function commandBox(command) {
  const parts = command.split(/(\/PATH\/TO\/[\w.]*|\bFILL_IN\b)/).map((part, index) => (index % 2 ? element("mark", {}, part) : part));
  return [element("code", {}, parts), parts.length > 1 && note("Put your own path or text in the marked place.")];
}

// The photos that this model, or else another of its versions, has been run on.
function knownPhotos() {
  const known = [featviz.own, ...featviz.runs].filter((run) => run.images && run.command && run.role !== "picture");
  return (known.find((run) => run.subject === featviz.own.subject) || known[0])?.images;
}

// The command with these words, for this model and this gallery.
function commandFor(...words) {
  const start = [featviz.own, ...featviz.runs].find((run) => run.subject === featviz.own.subject && run.command);
  return [start?.command || `python -m featviz model=${FILL_IN}/model.py:Name out=${FILL_IN}/gallery`, ...words.map(quoted)].join(" ");
}

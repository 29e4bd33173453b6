// What every page's scripts share. Data comes as scripts, since file:// may not fetch JSON.
"use strict";

const $ = (id) => document.getElementById(id);

window.featviz = {
  own: null, // a layer's page: its run, from _run.js
  runs: [], // all of this model's, in the order of their weights, from runs.js
  tables: {}, // for each layer that several runs drew, their columns, from tables.js
  kinds: {}, // what each kind of record adds to a unit's page, as unit_page.js describes
};

// Stored text only ever reaches the page as text nodes or URL parts.
function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat(3).filter(Boolean));
  return made;
}

const fill = (id, children) => $(id).replaceChildren(...[children].flat(4).filter(Boolean));
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const nameOf = (unit) => (unit.label ? `${unit.title}: ${unit.label}` : unit.title);
const isChannel = (key) => /^\d+$/.test(key);
// One setting of a run. In a narrow column it breaks after its "=".
const headOf = (text) => element("span", { className: "head" }, text.split(/(?<==)/).map((part) => [part, element("wbr")]));
const pathOf = (...parts) => parts.map(encodeURIComponent).join("/");
// As in formats/shell.py: double quotes where every shell reads them alike.
const quoted = (word) => /^[\w@+=:./-]+$/.test(word) ? word :
  /["$`!]|\\\\|\\$/.test(word) ? `'${word.replaceAll("'", `'"'"'`)}'` : `"${word}"`;

// Resolves to whether the script could be loaded.
const loadScript = (src) => new Promise((done) =>
  document.head.append(element("script", { src, onload: () => done(true), onerror: () => done(false) })));
const UNLOADED = "Some of the gallery's files are missing or damaged, so results may be missing here. " +
  "This command makes them again: python -m featviz task=gallery";

// A text's words, each without the ending of an English plural or participle: "stripes" and "striped" are one.
const IRREGULAR = new Map(Object.entries({ people: "person", children: "child", men: "man", women: "woman",
  mice: "mouse", geese: "goose", feet: "foot", teeth: "tooth", knives: "knife", cacti: "cactus", color: "colour", grey: "gray" }));
const stem = (word) => (IRREGULAR.get(word) ?? word)
  .replace(/(?<=ea|oa|\p{L}l|ar|oo)ves$/u, "f").replace(/(?<=\p{L}{2})ies$/u, "y").replace(/(?<=\p{L}[^\Wsu\d]|\p{L}s)es$/u, "e")
  .replace(/(?<=\p{L}{2}[^\Ws\d])s$/u, "").replace(/(?<=\p{L}{3})(?:(?<=(\p{L}))\1)?ed$/u, "").replace(/(?<=\p{L}{3})e$/u, "");
const wordsOf = (text) => text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];
const stemsOf = (text) => wordsOf(text).map(stem);

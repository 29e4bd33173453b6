// What tiles and panels are made of: figures, notes, crops of photos, and links to units.
"use strict";

function drawing(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children.flat());
  return made;
}

const figure = (value) => (value == null ? "–" : String(Number(value.toPrecision(3))));
const percent = (share) => `${share > 0 && share < 0.01 ? Number((share * 100).toPrecision(1)) : Math.round(share * 100)}%`;
const signed = (value) => (value > 0 ? "+" : "−") + figure(Math.abs(value));
const chips = (pairs, spell) => element("div", { className: "chips" },
  pairs.map(([name, value]) => element("span", {}, `${name} `, element("b", {}, spell(value)))));
const strip = (tiles) => element("div", { className: "strip" }, tiles);
const badge = (flag) => flag && element("span", { className: `badge ${flag}`, title: featviz.own.flags[flag] ?? "" }, flag);
const note = (...parts) => element("p", { className: "muted" }, ...parts);

const thumbnailUrl = (twin, photo) => `${runUrl(twin.run)}_photos/${encodeURIComponent(photo.thumbnail)}`;
const insetOf = (box) => [box[0], 1 - box[3], 1 - box[2], box[1]].map((share) => `${100 * share}%`).join(" ");
const photosOf = (unit) => [...unit.strongest, ...(unit.bands || []).flatMap((band) => band.photos), ...(unit.weakest || [])];

// The region of a photo that drives the unit, or all of it if there is none.
function crop(twin, photo) {
  const image = element("img", { src: thumbnailUrl(twin, photo), alt: photo.name, loading: "lazy" });
  const [top, left, bottom, right] = photo.box || [0, 0, 1, 1], high = bottom - top, wide = right - left;
  Object.assign(image.style, {
    width: `${100 / wide}%`, height: `${100 / high}%`, left: `${(-100 * left) / wide}%`, top: `${(-100 * top) / high}%`,
  });
  return element("span", { className: "crop" }, image);
}

// A whole photo, darkened where the unit is quiet, with its box.
function heated(url, name, { heat, box }) {
  const frame = element("span", { className: "heated" }, element("img", { src: url, alt: name }));
  if (heat) {
    const canvas = element("canvas", { width: heat[0].length, height: heat.length });
    const pixels = new ImageData(canvas.width, canvas.height);
    [...heat.join("")].forEach((digit, index) => {
      const share = parseInt(digit, 16) / 15;
      pixels.data.set([255 * share, 150 * share ** 2, 30, 205 - 150 * share], 4 * index);
    });
    canvas.getContext("2d").putImageData(pixels, 0, 0);
    frame.append(canvas);
  }
  if (box) {
    const outline = element("span", { className: "box" });
    outline.style.inset = insetOf(box);
    frame.append(outline);
  }
  return frame;
}

const photoTile = (twin, photo, shown = photo) =>
  element("a", { className: "tile", title: [photo.name, photo.label].filter(Boolean).join(": "), href: `${linkTo(twin.layer, twin.unit.key)},${photo.index}` },
    crop(twin, shown), element("span", { className: "caption" }, `${figure(photo.activation)} · ${photo.name}`));

// A link to any channel, with its drawn picture and its best crop.
function unitTile(layer, channel, caption, label) {
  const key = keyOf(channel), twins = twinsOf(layer, key);
  const picture = maximized(twins), scanned = inRole(twins.filter((twin) => twin.unit.strongest?.length), "photos");
  const name = `${channel} ${label || twins[0]?.unit.label || labelOf(layer, channel) || ""}`.trim();
  return element("a", { className: `tile ${picture && scanned ? "both" : ""}`, href: linkTo(layer, key), title: `${layer}, channel ${name}` },
    picture && element("img", { src: pictureUrl(picture), alt: `${layer}, channel ${name}` }),
    scanned && crop(scanned, scanned.unit.strongest[0]),
    !picture && !scanned && element("span", { className: "blank" }, "not drawn"),
    element("span", { className: "caption" }, name),
    caption && element("span", { className: "caption figure" }, caption));
}

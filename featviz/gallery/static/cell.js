// An atlas: the panel of a cell, and pan and zoom for its map.
"use strict";

function cellPanel(twin) {
  const { layer, unit } = twin;
  return [
    element("h3", {}, `The most typical of its ${unit.count} samples`),
    note(!unit.faithful && "This cell's picture responds more like a distant cell than like this one, so go by the crops."),
    strip(unit.strongest.map((photo) => photoTile(twin, photo))),
    unit.classes.length > 0 && [element("h3", {}, "Its classes"), chips(unit.classes, percent)],
    element("h3", {}, "Its main units"), note("By how many deviations each is above its usual value."),
    strip(unit.units.map(([channel, excess]) => unitTile(layer, channel, signed(excess)))),
  ].flat();
}

featviz.kinds.cell = { panels: [{ id: "cell", order: 10, show: cellPanel }] };

// The map scrolls within its frame, so touch works as usual.
if ($("map")) {
  const frame = $("map");
  let zoom = 1, dragged = 0;

  // Keep the point (x, y) of the frame where it is.
  function zoomBy(factor, x = frame.clientWidth / 2, y = frame.clientHeight / 2) {
    const before = zoom, [left, top] = [frame.scrollLeft + x, frame.scrollTop + y];
    zoom = Math.min(Math.max(zoom * factor, 1), 8);
    $("grid").style.width = `${100 * zoom}%`;
    frame.scrollTo((left * zoom) / before - x, (top * zoom) / before - y);
  }

  frame.addEventListener("wheel", (event) => {
    event.preventDefault();
    const { left, top } = frame.getBoundingClientRect();
    zoomBy(Math.exp(-event.deltaY / 400), event.clientX - left, event.clientY - top);
  }, { passive: false });
  frame.addEventListener("pointerdown", () => (dragged = 0));
  frame.addEventListener("pointermove", (event) => {
    if (event.pointerType !== "mouse" || event.buttons !== 1) return;
    dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
    frame.scrollBy(-event.movementX, -event.movementY);
  });
  frame.addEventListener("dragstart", (event) => event.preventDefault());
  frame.addEventListener("click", (event) => event.detail && dragged > 6 && event.preventDefault());
  $("zoom-in").addEventListener("click", () => zoomBy(1.5));
  $("zoom-out").addEventListener("click", () => zoomBy(1 / 1.5));
}

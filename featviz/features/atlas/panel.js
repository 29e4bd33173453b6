// An atlas: the panel of a cell, and pan and zoom for its map.

function cellPanel(twin) {
  const { layer, unit } = twin;
  return [
    element("h3", {}, `Real photos: the most typical of its ${unit.count} places`),
    note(!unit.faithful && "This cell's picture responds more like a distant cell than like this one, so go by the crops."),
    note("Under each is its cosine with the cell's mean response. At 1, they are the same."),
    strip(unit.strongest.map((photo) => photoTile(twin, photo))),
    unit.classes.length > 0 && [element("h3", {}, "Its classes"), chips(unit.classes, percent)],
    element("h3", {}, "Its main units"), note("By how many deviations each is above its usual value."),
    strip(unit.units.map(([channel, excess]) => unitTile(layer, channel, signed(excess)))),
  ].flat();
}

featviz.kinds.cell = {
  shows: "A drawn picture. It gives the layer the mean response of this cell's places in the photos.",
  photoFigure: "cosine with its cell",
  tile: (unit) => ({ style: `grid-area: ${unit.row + 1} / ${unit.column + 1}` }),
  panels: [{ id: "cell", order: 10, show: cellPanel }],
};

// The map scrolls within its frame, so one finger moves it as usual.
if ($("map")) {
  const frame = $("map");
  let zoom = 1, dragged = 0, spread = 0;

  // Keep the point (x, y) of the window where it is.
  function zoomBy(factor, x, y) {
    const box = frame.getBoundingClientRect(), before = zoom;
    const [across, down] = x == null ? [box.width / 2, box.height / 2] : [x - box.left, y - box.top];
    const [left, top] = [frame.scrollLeft + across, frame.scrollTop + down];
    zoom = Math.min(Math.max(zoom * factor, 1), 8);
    $("grid").style.width = `${100 * zoom}%`;
    frame.scrollTo((left * zoom) / before - across, (top * zoom) / before - down);
    remember();
  }

  const remember = () => sessionStorage.setItem(location.pathname, JSON.stringify([zoom, frame.scrollLeft, frame.scrollTop]));
  const [lastZoom, ...lastPlace] = JSON.parse(sessionStorage.getItem(location.pathname)) ?? [1, 0, 0];
  addEventListener("DOMContentLoaded", () => {
    zoomBy(lastZoom);
    frame.scrollTo(...lastPlace);
  });
  frame.addEventListener("scroll", remember);

  frame.addEventListener("wheel", (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // a pinch on a touchpad comes with Ctrl too
    event.preventDefault();
    zoomBy(Math.exp(-event.deltaY / 200), event.clientX, event.clientY);
  }, { passive: false });
  for (const type of ["touchstart", "touchmove"]) {
    frame.addEventListener(type, (event) => {
      if (event.touches.length !== 2) return;
      event.preventDefault();
      const [one, other] = event.touches, before = spread;
      spread = Math.hypot(one.clientX - other.clientX, one.clientY - other.clientY);
      if (type === "touchmove") zoomBy(spread / before, (one.clientX + other.clientX) / 2, (one.clientY + other.clientY) / 2);
    }, { passive: false });
  }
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
  addEventListener("keydown", (event) => {
    const factor = { "+": 1.5, "=": 1.5, "-": 1 / 1.5 }[event.key];
    if (factor && !event.ctrlKey && !event.metaKey && !$("unit").open) zoomBy(factor);
  });
}

// Pan and zoom for the grid of an atlas. The map scrolls within its frame, so touch works as usual.
"use strict";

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

// A gradient has no panel: its picture says it all.
featviz.kinds.gradient = {
  shows: "On the left is a real photo. On the right, it is bright where a change of the pixel would move the unit most.",
};

// Draws the figures that `page_of` was given.

function start(root, plots) {
  for (const [index, { data, layout }] of Object.entries(plots)) {
    plot(root.querySelector(`[data-plot="${index}"]`), data, layout);
  }
}

"""The notebook's controls, which solve again and redraw."""

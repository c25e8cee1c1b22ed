"""A plan for people: figures, the report and the widget."""

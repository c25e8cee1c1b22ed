"""Drawing. A view is handed what it draws, and never solves."""

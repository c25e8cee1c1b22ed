"""Starting the ranks, and ending them all when one fails or hangs."""

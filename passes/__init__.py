"""Graph to graph: one file a pass, and the toolkit they share. Nothing here is public."""

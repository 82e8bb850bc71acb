"""Questions about a graph, and the node builders that passes share. There is no pass here."""

"""Tools: names, search, permissions and results. Nothing here touches the network."""

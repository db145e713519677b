"""Works out which inputs of a graph reach which tables."""

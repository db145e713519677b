"""Works out what has changed since the last commit, and whether it may be published."""

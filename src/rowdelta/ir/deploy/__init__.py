"""Programs in a log: stored without weights, and built again by replicas."""

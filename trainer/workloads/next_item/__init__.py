"""The next-item workload: trains, measures and exports models that recommend items from a log of events."""

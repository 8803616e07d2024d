"""From a plan to batches: shuffle windows, the loader and prefetching."""

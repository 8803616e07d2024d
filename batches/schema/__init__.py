"""From a config with gaps, and one pass over the training rows, to a resolved config and the encoders' statistics."""

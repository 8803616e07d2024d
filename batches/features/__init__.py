"""What each column means to the model: feature types, labels, and the encoder that runs them."""

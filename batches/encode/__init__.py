"""Arrow arrays to NumPy values and lengths. No torch here, so serving runs the very code that training does."""

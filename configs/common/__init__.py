"""What all four packages use: errors, hashing and grouping."""

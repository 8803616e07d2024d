"""Makes ranking rows from a raw log. Whatever a row says of its user and item comes from strictly earlier events."""

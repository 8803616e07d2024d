"""Tables with a row for any ID, which evict the least recently used."""

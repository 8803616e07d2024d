"""Dynamic tables, which give any ID a row and evict the least recently used rows when they are full."""

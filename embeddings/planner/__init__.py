"""The sharding plan: which rank holds which part of each table."""

"""Delta and Iceberg tables. Their own clients say which files and rows are live, and jagline reads the Parquet."""

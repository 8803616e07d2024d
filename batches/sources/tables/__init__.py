"""Delta and Iceberg tables. Their client libraries say which files and rows are live, and jagline reads the Parquet."""

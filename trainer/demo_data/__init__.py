"""UCI Adult, for `jagline demo`: train.parquet and test.parquet. See CREDIT.md."""

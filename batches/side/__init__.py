"""Features that live outside the training rows: side tables and storages."""

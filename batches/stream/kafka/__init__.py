"""A Kafka topic as a stream, through the `confluent-kafka` package. Offsets live in the checkpoint, not the broker."""

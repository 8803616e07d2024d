"""librdkafka's mock cluster, which listens on loopback for as long as the client that made it lives."""

import ctypes
import json
import logging
from pathlib import Path

import pyarrow as pa


def arrow_message(rows):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, rows.schema) as writer:
        writer.write(rows)
    return sink.getvalue().to_pybytes()


class Cluster:
    """A partition keeps about its newest 5 MB. The Python client cannot make topics, so this calls the library."""

    def __init__(self):
        from confluent_kafka import Producer

        quiet = {"enable.metrics.push": False, "logger": logging.getLogger("librdkafka"), "log_level": 0}
        mapped = Path("/proc/self/maps").read_text().split()
        self._library = library = ctypes.CDLL(next(path for path in mapped if "librdkafka" in path))
        for function in ("conf_new", "new", "mock_cluster_new"):
            getattr(library, f"rd_kafka_{function}").restype = ctypes.c_void_p
        library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        settings = ctypes.c_void_p(library.rd_kafka_conf_new())
        for key, value in [(b"log_level", b"0"), (b"enable.metrics.push", b"false")]:
            library.rd_kafka_conf_set(settings, key, value, None, 0)
        self._owner = ctypes.c_void_p(library.rd_kafka_new(0, settings, None, 0))
        self._cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(self._owner, 1))
        self.brokers = library.rd_kafka_mock_cluster_bootstraps(self._cluster).decode()
        assert self.brokers.startswith("127.0.0.1:")
        self._producer = Producer({"bootstrap.servers": self.brokers, "message.max.bytes": 4 << 20, **quiet})

    def topic(self, name, partitions):
        """Makes the topic, and returns its address."""
        assert not self._library.rd_kafka_mock_topic_create(self._cluster, name.encode(), partitions, 1)
        return f"kafka://{self.brokers}/{name}"

    def send(self, address, partition, messages):
        """Dicts and lists are sent as JSON, Arrow data as IPC, and bytes and None as they are."""
        for message in messages:
            if isinstance(message, pa.Table | pa.RecordBatch):
                message = arrow_message(message)
            value = json.dumps(message) if isinstance(message, dict | list) else message
            self._producer.produce(address.rpartition("/")[2], value, partition=partition)
        assert not self._producer.flush(60)

    def set_down(self, is_down):
        switch = self._library.rd_kafka_mock_broker_set_down if is_down else self._library.rd_kafka_mock_broker_set_up
        switch(self._cluster, 1)

    def close(self):
        self._producer.close()
        self._library.rd_kafka_mock_cluster_destroy(self._cluster)
        self._library.rd_kafka_destroy(self._owner)

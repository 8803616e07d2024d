"""The addresses that serving scripts pass to `InferCtx`, which never contacts them."""

import os


def get_embedding_worker_services() -> list[str]:
    """Returns the address in `EMBEDDING_WORKER_SERVICE`, or PERSIA's default, as a list."""
    return [os.environ.get("EMBEDDING_WORKER_SERVICE") or "embedding_worker:8887"]

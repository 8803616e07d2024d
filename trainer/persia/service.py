"""The addresses that serving scripts pass to `InferCtx`, which never contacts them."""

import os


def get_embedding_worker_services() -> list[str]:
    return [os.environ.get("EMBEDDING_WORKER_SERVICE") or "embedding_worker:8887"]

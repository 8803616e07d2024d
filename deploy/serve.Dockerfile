# From the repository's root: docker build --file deploy/serve.Dockerfile --tag jagline-serve .
# It scores on a CPU, has neither TorchRec nor FBGEMM, and reads bundles from a volume or an object store.
FROM python:3.12-slim-bookworm

ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

RUN pip install torch==2.13.0 --index-url "$TORCH_INDEX"
COPY . /opt/jagline
# hadolint ignore=DL3013
RUN pip install --requirement /opt/jagline/requirements-serving.txt "faiss-cpu>=1.10" valkey \
    && pip install --no-deps /opt/jagline \
    && useradd --create-home --uid 1000 jagline

USER 1000
WORKDIR /home/jagline
EXPOSE 8000
# Give the bundle as the argument, and set JAGLINE_SERVE_TOKEN: without it, the server refuses to listen beyond loopback.
ENTRYPOINT ["jagline", "serve", "--host", "0.0.0.0", "--port", "8000"]

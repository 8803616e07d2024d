# From the repository's root: docker build --file deploy/train.Dockerfile --tag jagline-train .
# PyPI's torch brings the CUDA libraries, so the machine needs only an NVIDIA driver, 580 or later.
FROM python:3.12-slim-bookworm

ARG DEVICE=cuda
ARG EXTRAS=s3,report
ENV PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1

COPY . /opt/jagline
# torch and FBGEMM go in first, in the builds for DEVICE. The versions are those that setup.cfg allows.
# hadolint ignore=DL3013
RUN pip install --no-deps /opt/jagline \
    && python -m jagline.trainer.runtime.repair "$DEVICE" \
    && pip install "/opt/jagline[$EXTRAS]" \
    && useradd --create-home --uid 1000 jagline

USER 1000
WORKDIR /home/jagline
ENTRYPOINT ["jagline"]
CMD ["--help"]

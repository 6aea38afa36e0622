# The example trainer, with PyTorch and Fashion-MNIST. Build it from the repository's root:
#
#   docker build -f examples/Dockerfile -t gradwire-trainer .

ARG BASE=debian:12-slim

FROM $BASE AS build
WORKDIR /src
COPY packages.txt ./
RUN apt-get update \
 && sed -n '/^# To build/,/^$/{/^[a-z]/p}' packages.txt >/tmp/packages \
 && DEBIAN_FRONTEND=noninteractive xargs -a /tmp/packages \
      apt-get install -y --no-install-recommends \
 && python3 -m venv /opt/venv
COPY . ./
RUN /opt/venv/bin/pip wheel --no-deps --wheel-dir /wheels \
      --config-settings cmake.define.GRADWIRE_PROGRAM=OFF . \
 && /opt/venv/bin/pip install --no-deps --target /package /wheels/*.whl

FROM $BASE
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      dataset-fashion-mnist libhwy1 libsodium23 libspdlog1.10 libxxhash0 libzmq5 python3-venv \
      tini \
 && rm -rf /var/lib/apt/lists/* \
 && groupadd --gid 10001 gradwire \
 && useradd --uid 10001 --gid 10001 --no-log-init --home-dir /tmp gradwire \
 && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
# pip's default index has PyTorch with CUDA's libraries. Name one with CPU builds to do without.
ARG TORCH_INDEX_URL
COPY requirements-dev.txt /opt/venv/
RUN pip install --no-cache-dir --constraint /opt/venv/requirements-dev.txt \
      ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} numpy torch
# After PyTorch, so that a change to gradwire leaves that large layer as it is.
COPY --from=build /package /opt/venv/lib/python3.11/site-packages/
WORKDIR /app
COPY examples/train.py examples/
USER 10001:10001
# Fails the build if the list above lacks a library.
RUN python -c "import gradwire"
# PyTorch would name this folder after the user, and fails on a user id that has no name.
ENV TORCHINDUCTOR_CACHE_DIR=/tmp/torchinductor
# Process 1 gets no signal that it has no handler for, and Python has none for SIGTERM.
ENTRYPOINT ["tini", "--", "python", "-u", "examples/train.py"]

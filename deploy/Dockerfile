# From the repository's root:
#   docker build --file deploy/Dockerfile --target cpu --tag shardline:cpu .
#   docker build --file deploy/Dockerfile --target cuda --tag shardline:cuda .

# Any image with apt-get, and with `python` (3.11 or later, and its headers) and `pip` on its path.
ARG BASE=python:3.11-slim-bookworm

FROM $BASE AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore

# The dependencies have a layer of their own, which a change to the source leaves in the cache.
FROM base AS dependencies
COPY pyproject.toml /
RUN python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
    < /pyproject.toml > /dependencies.txt

FROM base AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
COPY . /source
RUN pip wheel --no-deps --wheel-dir /wheels /source

FROM base AS runtime
RUN useradd --uid 10001 --user-group --home-dir /cache --create-home shardline
COPY constraints.txt /etc/shardline/
COPY --from=dependencies /dependencies.txt /etc/shardline/
# Hugging Face, Triton, the driver and the peer-access probe all keep their caches under HOME.
# `::` is every address, of IPv4 and of IPv6, or of whichever the container has.
ENV HOME=/cache SHARDLINE_HOST=::
EXPOSE 50051 8000 5560
ENTRYPOINT ["shardline"]

FROM runtime AS cuda
# Triton compiles a little C when it starts. CUDA's libraries come with torch.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists/*
# Empty means pip's own index. PyPI's torch is built for CUDA 13, and brings the pinned Triton.
ARG TORCH_INDEX=
RUN pip install --constraint /etc/shardline/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
RUN pip install --constraint /etc/shardline/constraints.txt --requirement /etc/shardline/dependencies.txt
# Copied and not mounted, so that every builder's cache sees a change in the wheel.
COPY --from=build /wheels /wheels
RUN pip install --constraint /etc/shardline/constraints.txt /wheels/*.whl
# Some clusters mount the driver here, and do not tell the linker.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Libraries need a temporary folder, even when the root is read-only.
VOLUME /tmp
USER 10001:10001

FROM runtime AS cpu
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --constraint /etc/shardline/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
RUN pip install --constraint /etc/shardline/constraints.txt --requirement /etc/shardline/dependencies.txt
COPY --from=build /wheels /wheels
RUN pip install --constraint /etc/shardline/constraints.txt /wheels/*.whl
VOLUME /tmp
USER 10001:10001

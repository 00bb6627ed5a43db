# One image for each environment: a CUDA base, Python and one lock. crosstrain's own source is
# mounted when a job starts. `crosstrain images` supplies the context and the arguments.
ARG BASE_IMAGE=docker.io/nvidia/cuda:12.6.3-base-ubuntu24.04@sha256:c87e78933f4c16e3272123bf2f75537306596d0fbaa395a29696a22786e5ee0e
FROM ${BASE_IMAGE}

# The base's NVIDIA apt source is dropped: CUDA's libraries come from the lock.
RUN rm -f /etc/apt/sources.list.d/cuda*.list \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates libgomp1 python3 python3-venv \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*.bin \
    && (getent passwd 1000 || useradd --uid 1000 --user-group crosstrain)

# A mirror's address and its certificates are optional secrets, and the locks are mounted, so none
# of them stays in a layer.
RUN --mount=type=bind,source=bootstrap.txt,target=/run/bootstrap.txt \
    --mount=type=secret,id=index --mount=type=secret,id=certificates \
    if [ -s /run/secrets/index ]; then . /run/secrets/index; fi \
    && python3 -m venv /tmp/pip \
    && /tmp/pip/bin/pip install --no-cache-dir --require-hashes --target /opt/uv \
        --requirement /run/bootstrap.txt \
    && rm -rf /tmp/pip

ARG LOCK_DIGEST
RUN --mount=type=bind,target=/run/locks \
    --mount=type=secret,id=index --mount=type=secret,id=certificates \
    if [ -s /run/secrets/index ]; then . /run/secrets/index; fi \
    && export UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 VIRTUAL_ENV=/opt/environment \
    && /opt/uv/bin/uv venv --python /usr/bin/python3 /opt/environment \
    && /opt/uv/bin/uv pip sync --require-hashes "/run/locks/${LOCK_DIGEST}.txt" \
    && if [ -s /run/locks/unhashed.txt ]; then \
        /opt/uv/bin/uv pip install --requirement /run/locks/unhashed.txt; fi \
    && rm -f /tmp/uv-*.lock

# `torch.compile` builds its kernels with the image's own compiler.
RUN if [ -x /opt/environment/bin/torchrun ]; then apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends g++ python3-dev \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*.bin; fi

# The base asks for a driver of its own CUDA version, though the locks run on any of CUDA 12.
ENV NVIDIA_REQUIRE_CUDA="cuda>=12.0"

# A job compares this with the lock that it was planned with.
ENV CROSSTRAIN_IMAGE_LOCK=${LOCK_DIGEST} PATH=/opt/environment/bin:${PATH}
USER 1000:1000

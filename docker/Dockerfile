# From the repository's root: docker build -f docker/Dockerfile --build-arg DEVICE=cuda -t flowzoo:cuda .
FROM python:3.11-slim-bookworm

# torch.compile builds Triton's launchers and its CPU kernels with g++; the base image has Python's headers.
# Debian drops old versions from its mirrors, so pins would break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ tini \
    && rm -rf /var/lib/apt/lists/*

# PyPI's torch brings CUDA, cuDNN, NCCL and Triton, so the host needs only a driver.
ARG DEVICE=cuda
RUN case "$DEVICE" in \
        cuda) set -- ;; \
        cpu) set -- --index-url https://download.pytorch.org/whl/cpu ;; \
        *) echo "DEVICE must be cuda or cpu, not '$DEVICE'." >&2; exit 1 ;; \
    esac \
    && pip install --no-cache-dir "$@" torch==2.14.1 torchvision==0.29.1

COPY pyproject.toml README.md /src/
COPY flowzoo /src/flowzoo
COPY recipes /src/recipes
RUN pip install --no-cache-dir "/src[onnx,text]"

# Anyone may write to these, so that --user can match the owner of a mounted directory.
RUN useradd --uid 1000 --home-dir /cache --no-create-home flowzoo \
    && install -d -m 1777 /cache /workspace
# Triton, torch.hub and Matplotlib cache under HOME. torch asks for USER where a user id has no account.
ENV HOME=/cache \
    USER=flowzoo \
    FLOWZOO_CACHE=/cache/flowzoo \
    FLOWZOO_DATA=/workspace/.flowzoo-data \
    HF_HOME=/cache/huggingface \
    TORCHINDUCTOR_CACHE_DIR=/cache/inductor \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PYTHONUNBUFFERED=1
USER 1000
WORKDIR /workspace

# Process 1 ignores a signal until it has a handler for it. tini runs as process 1 and forwards signals.
ENTRYPOINT ["tini", "--"]
CMD ["flowzoo", "--help"]

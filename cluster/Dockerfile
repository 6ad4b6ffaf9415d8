# From the repository's root: docker build -f cluster/Dockerfile -t YOUR_REGISTRY/reid .
# PyTorch's wheels include CUDA 13. The host needs NVIDIA's container toolkit and driver 580 or later.
FROM python:3.14-slim-bookworm

# KubeRay's health checks use wget, Ray's launcher uses rsync and ssh, and torch.compile uses g++.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/reid
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY reid reid
COPY sweeps sweeps
# hadolint ignore=DL3013
RUN pip install --no-cache-dir --constraint constraints.txt . "ray[default]" boto3 \
    && useradd --create-home --uid 1000 ray \
    && install -d -o ray -g ray -m 700 /home/ray/.ray

USER 1000
WORKDIR /home/ray
# Ray's launcher mounts the token under the image's HOME, or under /root if the image does not set it.
ENV HOME=/home/ray \
    RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=off \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility

# This image has never been built. See docs/deployment.md.
FROM python:3.12-slim

# Triton compiles a launcher for its kernels when they first run.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=postgres,s3
COPY pyproject.toml README.md LICENSE /opt/tinsmith/
COPY src /opt/tinsmith/src
RUN pip install --no-cache-dir "/opt/tinsmith[${EXTRAS}]"

RUN useradd --uid 1000 --create-home tinsmith && install --directory --owner tinsmith /data
USER 1000
WORKDIR /data
VOLUME /data
# Where GKE mounts the node's driver. It sets no library path itself.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENV HF_HOME=/data/huggingface
EXPOSE 8000
ENTRYPOINT ["tinsmith"]
CMD ["--help"]

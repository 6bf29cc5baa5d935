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
ENV HF_HOME=/data/huggingface
EXPOSE 8000
ENTRYPOINT ["tinsmith"]
CMD ["--help"]

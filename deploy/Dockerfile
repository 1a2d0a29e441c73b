# Build it in a checkout of quorumsgd: docker build -f DIR/Dockerfile -t IMAGE .
FROM python:3.11-slim-bookworm
RUN apt-get update \
    && apt-get install -y --no-install-recommends dataset-fashion-mnist gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip install --no-cache-dir '/source[prometheus]' && rm -rf /source
# Put your own plug-in files in /work, in an image that starts from this one.
RUN useradd --uid 1000 --create-home quorumsgd
ENV XDG_CACHE_HOME=/tmp/cache
USER 1000
WORKDIR /work
ENTRYPOINT ["quorumsgd"]

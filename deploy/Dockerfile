# From the repository's root: docker build -f deploy/Dockerfile -t autotune .
FROM python:3.11-slim

# g++ is for AOTInductor, and wget for KubeRay's probes.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ wget \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /source/
COPY autotune /source/autotune
COPY search_spaces /source/search_spaces
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[hf,timm,serve,server]"
COPY deploy/ray-node.sh mlflow/shared.sh /usr/local/bin/

RUN useradd --uid 1000 --create-home autotune \
    && install -d -o autotune -g autotune /var/lib/autotune
USER 1000
WORKDIR /var/lib/autotune
CMD ["autotune", "daemon"]

# The image of every pod in rayjob.yaml. PyTorch bundles CUDA, so a node needs only its GPU driver.
FROM python:3.14-slim

# KubeRay's health probes run wget.
RUN apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

COPY scripts/node/requirements.txt /opt/fewshot-search/
RUN pip install --no-deps --no-cache-dir --requirement /opt/fewshot-search/requirements.txt

COPY data_prep /opt/fewshot-search/data_prep
COPY fsl_models /opt/fewshot-search/fsl_models
COPY pipeline /opt/fewshot-search/pipeline
COPY search_spaces /opt/fewshot-search/search_spaces

ENV PYTHONPATH=/opt/fewshot-search \
    RAY_health_check_timeout_ms=3000 \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled \
    MLFLOW_DISABLE_TELEMETRY=true \
    HF_HUB_DISABLE_TELEMETRY=1

RUN useradd --create-home --uid 1000 fewshot
USER 1000
WORKDIR /home/fewshot
# Without this file, Ray's head queries three clouds' metadata services.
RUN echo '{}' > ray_bootstrap_config.yaml

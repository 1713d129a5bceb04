# Sourced by every shell that Ray or `pipeline.cluster` starts on a node.
export PATH="$HOME/fewshot-search/venv/bin:$PATH"
export RAY_AUTH_MODE=token
export RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
# Ray then declares a silent node dead after 30 s instead of 65.
export RAY_health_check_timeout_ms=3000
export RAY_USAGE_STATS_ENABLED=0
# Even with usage statistics disabled, the head would send one report of that setting.
export RAY_USAGE_STATS_REPORT_URL=disabled
export MLFLOW_DISABLE_TELEMETRY=true
export MLFLOW_MODEL_CATALOG_URI=
export HF_HUB_DISABLE_TELEMETRY=1

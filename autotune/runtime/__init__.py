"""Artifact folder -> predictions.

This package is copied into every registered model, so it imports only its own files, relatively.
"""

import os

# These libraries report to outside hosts unless told not to before they are imported.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1",
    OPENVINO_TELEMETRY_OPTOUT="1",
    MLFLOW_DISABLE_TELEMETRY="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
)

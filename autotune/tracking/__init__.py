"""Everything that touches MLflow."""

import os

os.environ["MLFLOW_UV_AUTO_DETECT"] = "false"  # else the user's project files join each package
os.environ["MLFLOW_RECORD_ENV_VARS_IN_MODEL_LOGGING"] = "false"
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
# MLflow's own defaults keep trying an absent server for minutes.
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")

#!/bin/sh
# An MLflow server for several project folders on one host. It has no login, so it stays on loopback.
set -eu
folder=${1:?usage: server.sh FOLDER [PORT]}
mkdir -p "$folder"
folder=$(cd "$folder" && pwd)

export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
exec "${PYTHON:-python3}" -P -m mlflow server --host 127.0.0.1 --port "${2:-5000}" --workers 1 \
    --backend-store-uri "sqlite:///$folder/mlflow.db" --artifacts-destination "$folder/artifacts"

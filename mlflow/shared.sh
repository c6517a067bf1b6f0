#!/bin/sh
# A shared MLflow server: PostgreSQL, proxied artifacts, and a login. It needs the `server` extra.
set -eu
folder=${1:?usage: shared.sh ARTIFACT_FOLDER [PORT]}
: "${MLFLOW_BACKEND_STORE_URI:?Set it to postgresql+psycopg://USER:PASSWORD@HOST/DATABASE}"
: "${MLFLOW_AUTH_ADMIN_PASSWORD:?Choose a password of 12 characters or more for the user admin}"
: "${MLFLOW_FLASK_SERVER_SECRET_KEY:?Set it to a random text, such as from: openssl rand -hex 32}"
mkdir -p "$folder"
folder=$(cd "$folder" && pwd)

# MLflow reads its users' database only from a file. It stays out of the folder that is served.
umask 077
export MLFLOW_AUTH_CONFIG_PATH="$folder/auth.ini"
cat >"$MLFLOW_AUTH_CONFIG_PATH" <<END
[mlflow]
database_uri = $(printf %s "$MLFLOW_BACKEND_STORE_URI" | sed 's/%/%%/g')
admin_username = admin
default_permission = READ
auth_cache_ttl_seconds = 60
END

# MLflow's Assistant would run commands on this host. It may use only a Docker that is not there.
export MLFLOW_ENABLE_ASSISTANT_SANDBOX=true DOCKER_HOST="unix://$folder/no-docker"
export MLFLOW_DISABLE_TELEMETRY=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
exec "${PYTHON:-python3}" -P -m mlflow server --app-name basic-auth \
    --host "${MLFLOW_HOST:-127.0.0.1}" --port "${2:-5000}" --workers "${MLFLOW_WORKERS:-2}" \
    --artifacts-destination "$folder/artifacts"

#!/bin/sh
# Makes a virtual environment that holds only what a pulled model needs.
set -eu
model=${1:?usage: serving-env.sh PULLED_MODEL NEW_ENVIRONMENT}
environment=${2:?usage: serving-env.sh PULLED_MODEL NEW_ENVIRONMENT}

"${PYTHON:-python3}" -m venv "$environment"
"$environment/bin/pip" install --quiet --no-compile --requirement "$model/requirements.txt"

#!/bin/sh
# `ray start` for autotune: timings at full priority, and no report or probe to outside hosts.
#   ray-node.sh --head --port 6379 [--num-cpus 0] [--block]
#   ray-node.sh --address HEAD:6379 [--block]
set -eu
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9
export RAY_worker_niceness=0 RAY_memory_monitor_refresh_ms=0

# Whoever reaches Ray's ports can run code.
export RAY_AUTH_MODE=token
: "${RAY_AUTH_TOKEN:?Set it to the same random text on every node, such as from: openssl rand -hex 32}"

if [ "${1:-}" = --head ]; then
    # Without this file, the head asks cloud metadata addresses who it is.
    [ -e "$HOME/ray_bootstrap_config.yaml" ] || echo '{}' >"$HOME/ray_bootstrap_config.yaml"
    set -- "$@" --include-dashboard false --disable-usage-stats
fi
exec "${RAY:-ray}" start "$@"

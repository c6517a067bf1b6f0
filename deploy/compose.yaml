# The five secrets come from the environment or deploy/.env. None has a default.
name: autotune

x-autotune: &autotune
  image: autotune
  build: {context: .., dockerfile: deploy/Dockerfile}
  user: "1000"
  init: true
  restart: unless-stopped
  shm_size: 1gb

x-ray: &ray
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?}

services:
  postgres:
    image: postgres:17
    user: postgres
    restart: unless-stopped
    environment:
      POSTGRES_USER: autotune
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, autotune]
      interval: 5s

  mlflow:
    <<: *autotune
    command: [shared.sh, /var/lib/autotune]
    environment:
      MLFLOW_HOST: 0.0.0.0
      MLFLOW_SERVER_ALLOWED_HOSTS: mlflow:5000,localhost:5000,127.0.0.1:5000
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg://autotune:${POSTGRES_PASSWORD:?}@postgres/autotune
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD:?}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?}
    ports: [127.0.0.1:5000:5000]
    volumes: [artifacts:/var/lib/autotune]
    depends_on: {postgres: {condition: service_healthy}}
    healthcheck:
      test: [CMD, wget, -qO-, http://127.0.0.1:5000/health]
      interval: 5s
      start_period: 2m

  ray-head:
    <<: *autotune
    command: [ray-node.sh, --head, --port, "6379", --num-cpus, "0", --block]
    environment: *ray

  # One a host: two containers would not take turns in timing.
  ray-worker:
    <<: *autotune
    command: [ray-node.sh, --address, ray-head:6379, --block]
    environment: *ray
    depends_on: [ray-head]

  daemon:
    <<: *autotune
    # A Ray driver needs a node of its own; this one takes no trials.
    command:
      - sh
      - -c
      - ray-node.sh --address ray-head:6379 --num-cpus 0 && exec autotune daemon /config/daemon.yaml --host 0.0.0.0
    environment:
      <<: *ray
      RAY_ADDRESS: ray-head:6379
      MLFLOW_TRACKING_URI: http://mlflow:5000
      MLFLOW_TRACKING_USERNAME: admin
      MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?}
      AUTOTUNE_DATABASE_URL: postgresql://autotune:${POSTGRES_PASSWORD:?}@postgres/autotune
    volumes: ["${AUTOTUNE_CONFIG:-./config}:/config:ro", state:/var/lib/autotune]
    stop_grace_period: 40s
    depends_on: {mlflow: {condition: service_healthy}, ray-worker: {condition: service_started}}
    healthcheck:
      test: [CMD, wget, -qO-, http://127.0.0.1:9464/healthz]

  prometheus:
    image: prom/prometheus:v3.5.0
    user: nobody
    restart: unless-stopped
    volumes: [./prometheus:/etc/prometheus:ro, prometheus:/prometheus]
    ports: [127.0.0.1:9090:9090]

  grafana:
    image: grafana/grafana:12.1.0
    user: "472"
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
      GF_PLUGINS_PUBLIC_KEY_RETRIEVAL_DISABLED: "true"
      GF_SECURITY_DISABLE_GRAVATAR: "true"
    volumes: [./grafana:/etc/grafana/provisioning:ro, grafana:/var/lib/grafana]
    ports: [127.0.0.1:3000:3000]

volumes: {postgres: {}, artifacts: {}, state: {}, prometheus: {}, grafana: {}}

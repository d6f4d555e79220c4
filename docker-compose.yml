# `make stack` writes the secrets to .env and starts this. docs/monitoring.md describes it.
name: meter

x-checks: &checks
  interval: 10s
  timeout: 5s
  retries: 6
  start_period: 60s

services:
  meter:
    build: .
    restart: unless-stopped
    environment:
      METER_ADMIN_HOST: 0.0.0.0
      METER_ADMIN_TOKEN: ${METER_ADMIN_TOKEN:?run make stack}
      METER_DATABASE: postgresql://meter@postgres/meter
      METER_PRICES: /etc/meter/prices.toml
      PGPASSWORD: ${POSTGRES_PASSWORD:?run make stack}
      # Passed on if .env or the shell sets them.
      METER_UPSTREAM:
      METER_UPSTREAM_KEY:
      METER_WORKERS:
      METER_PUBLIC_URL:
      OTEL_EXPORTER_OTLP_ENDPOINT:
      OTEL_EXPORTER_OTLP_HEADERS:
      OTEL_SERVICE_NAME:
    ports: ["127.0.0.1:8787:8787", "127.0.0.1:8788:8788"]
    volumes:
      - journal:/var/lib/meter
      - ./deploy/meter:/etc/meter:ro
    depends_on:
      postgres: {condition: service_healthy}
    # Open calls get ten minutes to end.
    stop_grace_period: 11m
    healthcheck:
      <<: *checks
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8788/readyz')"]

  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: meter
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run make stack}
      METER_READ_PASSWORD: ${METER_READ_PASSWORD:?run make stack}
    ports: ["127.0.0.1:5433:5432"]
    volumes:
      - ledger:/var/lib/postgresql
      - ./deploy/postgres:/docker-entrypoint-initdb.d:ro
    shm_size: 256m
    healthcheck:
      <<: *checks
      # Over TCP, which stays closed until the first start has made the reader's role.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=meter]

  prometheus:
    image: prom/prometheus:v3.13.4
    restart: unless-stopped
    command:
      - --config.file=/etc/meter/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=35d
      - --web.external-url=http://127.0.0.1:9090
    secrets: [admin_token]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - prometheus:/prometheus
      - ./deploy/prometheus:/etc/meter:ro
    healthcheck:
      <<: *checks
      test: [CMD, wget, -qO-, "http://127.0.0.1:9090/-/ready"]

  alertmanager:
    image: prom/alertmanager:v0.35.1
    restart: unless-stopped
    entrypoint: [/bin/sh, /etc/meter/start.sh, /bin/alertmanager]
    command:
      - --storage.path=/alertmanager
      - --cluster.listen-address=
      - --web.external-url=http://127.0.0.1:9093
    environment:
      ALERT_SLACK_URL:
      ALERT_WEBHOOK_URL:
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - alertmanager:/alertmanager
      - ./deploy/alertmanager:/etc/meter:ro
    healthcheck:
      <<: *checks
      test: [CMD, wget, -qO-, "http://127.0.0.1:9093/-/ready"]

  grafana:
    image: grafana/grafana:13.3.1
    restart: unless-stopped
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run make stack}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/meter/dashboards/traffic.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      # Both data sources are bundled plugins, which a failed update would unload.
      GF_PLUGINS_PREINSTALL_AUTO_UPDATE: "false"
      METER_READ_PASSWORD: ${METER_READ_PASSWORD:?run make stack}
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - grafana:/var/lib/grafana
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./dashboards:/etc/meter/dashboards:ro
    healthcheck:
      <<: *checks
      test: [CMD, wget, -qO-, "http://127.0.0.1:3000/api/health"]

secrets:
  admin_token:
    environment: METER_ADMIN_TOKEN

volumes:
  journal:
  ledger:
  prometheus:
  alertmanager:
  grafana:

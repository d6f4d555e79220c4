# Laid over docker-compose.yml by `make stack-demo`. The project's name gives it volumes of its own.
name: meter-demo

services:
  meter:
    command:
      - demo
      - --host=0.0.0.0
      - --port=8787
      - --admin-host=0.0.0.0
      - --admin-port=8788
      - --data-dir=/var/lib/meter
      - --database=postgresql://meter@postgres/meter
    environment:
      METER_UPSTREAM_KEY: ""
      OTEL_SDK_DISABLED: "true"
    stop_grace_period: 20s

  # A simulated storm must wake nobody.
  alertmanager:
    environment:
      ALERT_SLACK_URL: ""
      ALERT_WEBHOOK_URL: ""

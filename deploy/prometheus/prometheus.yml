global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  # The MeterDown alert looks for this job's name.
  - job_name: meter
    authorization:
      credentials_file: /run/secrets/admin_token
    static_configs:
      - targets: ["meter:8788"]

apiVersion: 1

datasources:
  - name: Prometheus
    uid: meter-prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      timeInterval: 15s

  - name: Ledger
    uid: meter-ledger
    type: grafana-postgresql-datasource
    url: postgres:5432
    user: meter_read
    jsonData:
      database: meter
      sslmode: disable
      postgresVersion: 1500
    secureJsonData:
      password: $METER_READ_PASSWORD

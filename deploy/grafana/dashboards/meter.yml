apiVersion: 1

providers:
  - name: meter
    folder: meter
    type: file
    options:
      path: /etc/meter/dashboards

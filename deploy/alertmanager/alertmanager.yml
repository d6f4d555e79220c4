route:
  receiver: operator
  group_by: [alertname, job, model]
  group_wait: 15s
  group_interval: 5m
  repeat_interval: 4h

inhibit_rules:
  - source_matchers: [alertname="MeterOverloadStorm"]
    target_matchers: [alertname="MeterOverloadSustained"]
    equal: [job, model]
  - source_matchers: [alertname="MeterJournalUnwritable"]
    target_matchers: [alertname="MeterCallsRefused"]
    equal: [job, instance]

# Keep this last: start.sh adds ALERT_SLACK_URL and ALERT_WEBHOOK_URL to it.
receivers:
  - name: operator

# Run with `promtool test rules deploy/prometheus/rules.test.yml`. `interval` is the time between samples.
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: a storm on one model pages within minutes, and clears
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x30}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="answered"}', values: 0+100x10 1050+50x9 1600+100x10}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: 0+0x10 50+50x9 500+0x10}
      - {series: 'meter_generations_total{job="meter", instance="a", model="busy", result="answered"}', values: 0+9000x30}
    alert_rule_test:
      - {alertname: MeterOverloadStorm, eval_time: 10m}
      - alertname: MeterOverloadStorm
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: overloaded, severity: page}
            exp_annotations: {summary: "30% of calls to m were overloaded in 5 minutes"}
      - {alertname: MeterOverloadStorm, eval_time: 26m}

  - name: two calls' three tries on a quiet service wake nobody
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x20}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="answered"}', values: 0+0x20}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: 0+0x5 6+0x15}
    alert_rule_test:
      - {alertname: MeterOverloadStorm, eval_time: 8m}
      - {alertname: MeterOverloadStorm, eval_time: 11m}
      - {alertname: MeterOverloadStorm, eval_time: 12m}
      - {alertname: MeterOverloadSustained, eval_time: 15m}

  - name: a storm on a quiet service pages
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x10}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="answered"}', values: 0+0x10}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: 0+1x10}
    alert_rule_test:
      - alertname: MeterOverloadStorm
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: overloaded, severity: page}
            exp_annotations: {summary: "100% of calls to m were overloaded in 5 minutes"}

  - name: callers' bad requests do not hide a storm
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x10}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="invalid"}', values: 0+9000x10}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="answered"}', values: 0+10x10}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: 0+10x10}
    alert_rule_test:
      - alertname: MeterOverloadStorm
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: overloaded, severity: page}
            exp_annotations: {summary: "50% of calls to m were overloaded in 5 minutes"}

  - name: a steady 5% warns and does not page
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x70}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="answered"}', values: 0+95x70}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: 0+5x70}
    alert_rule_test:
      - {alertname: MeterOverloadStorm, eval_time: 70m}
      - alertname: MeterOverloadSustained
        eval_time: 70m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: overloaded, severity: warning}
            exp_annotations: {summary: "5% of calls to m were overloaded in an hour"}

  - name: a steady 1% does neither
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x70}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="answered"}', values: 0+990x70}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: 0+10x70}
    alert_rule_test:
      - {alertname: MeterOverloadStorm, eval_time: 70m}
      - {alertname: MeterOverloadSustained, eval_time: 70m}

  - name: a storm before a new meter's first scrape
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -10+0x10}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="answered"}', values: 20+0x10}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: 20+0x10}
    alert_rule_test:
      - alertname: MeterOverloadStorm
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: overloaded, severity: page}
            exp_annotations: {summary: "50% of calls to m were overloaded in 5 minutes"}
      - {alertname: MeterOverloadStorm, eval_time: 6m}
      - alertname: MeterOverloadSustained
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: overloaded, severity: warning}
            exp_annotations: {summary: "50% of calls to m were overloaded in an hour"}

  - name: a storm in the first sample of a new model's series
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x20}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: _x10 20+0x10}
    alert_rule_test:
      - {alertname: MeterOverloadStorm, eval_time: 9m}
      - alertname: MeterOverloadStorm
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: overloaded, severity: page}
            exp_annotations: {summary: "100% of calls to m were overloaded in 5 minutes"}
      - {alertname: MeterOverloadStorm, eval_time: 16m}

  - name: old overloads are no storm to a Prometheus that has just started
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x10}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="answered"}', values: 500+1x10}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: 500+0x10}
    alert_rule_test:
      - {alertname: MeterOverloadStorm, eval_time: 2m}
      - {alertname: MeterOverloadStorm, eval_time: 7m}
      - {alertname: MeterOverloadSustained, eval_time: 10m}

  - name: a restart is no storm
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x9 stale 650+0x9}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="answered"}', values: 900+10x9 stale 5+10x9}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: 500+0x9 stale 1+0x9}
    alert_rule_test:
      - {alertname: MeterOverloadStorm, eval_time: 13m}
      - {alertname: MeterOverloadSustained, eval_time: 20m}

  - name: a storm keeps paging across a restart
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x9 stale 650+0x9}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: 0+10x9 stale 1+10x9}
    alert_rule_test:
      - alertname: MeterOverloadStorm
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: overloaded, severity: page}
            exp_annotations: {summary: "100% of calls to m were overloaded in 5 minutes"}
      - alertname: MeterOverloadStorm
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: overloaded, severity: page}
            exp_annotations: {summary: "100% of calls to m were overloaded in 5 minutes"}
      - alertname: MeterOverloadStorm
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: overloaded, severity: page}
            exp_annotations: {summary: "100% of calls to m were overloaded in 5 minutes"}

  - name: a restart that hides in equal counts
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x9 590+0x9}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: 20+0x19}
    alert_rule_test:
      - {alertname: MeterOverloadStorm, eval_time: 9m}
      - alertname: MeterOverloadStorm
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: overloaded, severity: page}
            exp_annotations: {summary: "100% of calls to m were overloaded in 5 minutes"}

  - name: several meters add up
    interval: 1m
    input_series:
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="overloaded"}', values: 0+0x5 6+0x5}
      - {series: 'meter_generations_total{job="meter", instance="b", model="m", result="overloaded"}', values: 0+0x5 6+0x5}
    alert_rule_test:
      - alertname: MeterOverloadStorm
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: overloaded, severity: page}
            exp_annotations: {summary: "100% of calls to m were overloaded in 5 minutes"}

  - name: rate limits
    interval: 1m
    input_series:
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="answered"}', values: 0+90x20}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="rate_limited"}', values: 0+1x9 19+10x10}
    alert_rule_test:
      - {alertname: MeterRateLimited, eval_time: 9m}
      - alertname: MeterRateLimited
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: rate_limited, severity: warning}
            exp_annotations: {summary: "10% of calls to m hit a rate limit"}

  - name: upstream failures
    interval: 1m
    input_series:
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="answered"}', values: 0+80x20}
      - {series: 'meter_generations_total{job="meter", instance="a", model="m", result="failed"}', values: 0+1x9 29+20x10}
    alert_rule_test:
      - {alertname: MeterUpstreamFailing, eval_time: 9m}
      - alertname: MeterUpstreamFailing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: meter, model: m, result: failed, severity: page}
            exp_annotations: {summary: "20% of calls to m failed upstream"}

  - name: an API that hangs, but not one stuck stream or a few slow ones among many
    interval: 1m
    input_series:
      - {series: 'meter_open_streams{job="meter", instance="a"}', values: 1+0x9 100+0x9 20+0x9}
      - {series: 'meter_stalled_streams{job="meter", instance="a"}', values: 1+0x9 5+0x9 10+0x9}
    alert_rule_test:
      - {alertname: MeterUpstreamStalled, eval_time: 9m}
      - {alertname: MeterUpstreamStalled, eval_time: 19m}
      - alertname: MeterUpstreamStalled
        eval_time: 26m
        exp_alerts:
          - exp_labels: {job: meter, severity: page}
            exp_annotations: {summary: "50% of open streams have had no answer for over 10 seconds"}

  - name: slow first tokens, but not on a model with few calls
    interval: 1m
    input_series:
      - {series: 'meter_time_to_first_token_seconds_bucket{job="meter", instance="a", model="m", le="10.0"}', values: 0+10x15 150+0x25}
      - {series: 'meter_time_to_first_token_seconds_bucket{job="meter", instance="a", model="m", le="30.0"}', values: 0+10x40}
      - {series: 'meter_time_to_first_token_seconds_bucket{job="meter", instance="a", model="m", le="+Inf"}', values: 0+10x40}
      - {series: 'meter_time_to_first_token_seconds_count{job="meter", instance="a", model="m"}', values: 0+10x40}
      - {series: 'meter_time_to_first_token_seconds_bucket{job="meter", instance="a", model="rare", le="10.0"}', values: 0+0x40}
      - {series: 'meter_time_to_first_token_seconds_bucket{job="meter", instance="a", model="rare", le="30.0"}', values: 0+1x40}
      - {series: 'meter_time_to_first_token_seconds_bucket{job="meter", instance="a", model="rare", le="+Inf"}', values: 0+1x40}
      - {series: 'meter_time_to_first_token_seconds_count{job="meter", instance="a", model="rare"}', values: 0+1x40}
    alert_rule_test:
      - {alertname: MeterSlowFirstToken, eval_time: 15m}
      - alertname: MeterSlowFirstToken
        eval_time: 35m
        exp_alerts:
          - exp_labels: {job: meter, model: m, severity: warning}
            exp_annotations: {summary: "One stream in 20 from m waits over 29s to start"}

  - name: a jump in spend
    interval: 1m
    input_series:
      - {series: 'meter_cost_usd_total{job="meter", instance="a", key="k", model="m"}', values: 0+1x240 245+5x70}
    alert_rule_test:
      - {alertname: MeterSpendJump, eval_time: 1h}
      - {alertname: MeterSpendJump, eval_time: 130m}
      - {alertname: MeterSpendJump, eval_time: 4h}
      - alertname: MeterSpendJump
        eval_time: 305m
        exp_alerts:
          - exp_labels: {job: meter, severity: warning}
            exp_annotations: {summary: "The last hour cost $300.00, over three times any hour of the week before"}

  - name: a large batch in the first sample of a new key's series
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x310}
      - {series: 'meter_cost_usd_total{job="meter", instance="a", key="k", model="m"}', values: 0+0.1x310}
      - {series: 'meter_cost_usd_total{job="meter", instance="a", key="new", model="m"}', values: _x300 900+0x10}
    alert_rule_test:
      - alertname: MeterSpendJump
        eval_time: 307m
        exp_alerts:
          - exp_labels: {job: meter, severity: warning}
            exp_annotations: {summary: "The last hour cost $906.00, over three times any hour of the week before"}

  - name: a jump in pennies
    interval: 1m
    input_series:
      - {series: 'meter_cost_usd_total{job="meter", instance="a", key="k", model="m"}', values: 0+0.001x240 0.34+0.1x70}
    alert_rule_test:
      - {alertname: MeterSpendJump, eval_time: 305m}

  - name: more answers cut off than usual
    interval: 1m
    input_series:
      - {series: 'meter_stop_reasons_total{job="meter", instance="a", stop_reason="end_turn"}', values: 0+80x150 12050+50x50}
      - {series: 'meter_stop_reasons_total{job="meter", instance="a", stop_reason="max_tokens"}', values: 0+20x150 3050+50x50}
    alert_rule_test:
      - {alertname: MeterMaxTokensRising, eval_time: 30m}
      - {alertname: MeterMaxTokensRising, eval_time: 150m}
      - alertname: MeterMaxTokensRising
        eval_time: 190m
        exp_alerts:
          - exp_labels: {job: meter, severity: warning}
            exp_annotations: {summary: "50% of answers are cut off at max_tokens"}

  - name: the first call of a model with no price
    interval: 1m
    input_series:
      - {series: 'meter_unpriced_requests_total{job="meter", instance="a", model="m"}', values: 0+0x80}
      - {series: 'meter_unpriced_requests_total{job="meter", instance="a", model="new"}', values: _x5 1+0x75}
    alert_rule_test:
      - {alertname: MeterUnpricedUsage, eval_time: 4m}
      - alertname: MeterUnpricedUsage
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: meter, model: new, severity: warning}
            exp_annotations: {summary: "Calls to new have no price, so totals leave them out"}
      - {alertname: MeterUnpricedUsage, eval_time: 70m}

  - name: a budget at 80%, seen by two meters
    interval: 1m
    input_series:
      - {series: 'meter_budget_used_ratio{job="meter", instance="a", scope="customer", name="acme", per="month"}', values: 0.79 0.8}
      - {series: 'meter_budget_used_ratio{job="meter", instance="b", scope="customer", name="acme", per="month"}', values: 0.79 0.8}
    alert_rule_test:
      - {alertname: MeterBudgetNearlySpent, eval_time: 0m}
      - alertname: MeterBudgetNearlySpent
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: meter, scope: customer, name: acme, per: month, severity: warning}
            exp_annotations: {summary: "The customer acme has spent 80% of its budget (month)"}

  - name: meter down, but not for one scrape
    interval: 1m
    input_series:
      - {series: 'up{job="meter", instance="a"}', values: 1 0 1 1 0 0 0}
    alert_rule_test:
      - {alertname: MeterDown, eval_time: 1m}
      - {alertname: MeterDown, eval_time: 3m}
      - alertname: MeterDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: meter, instance: a, severity: page}
            exp_annotations: {summary: "Prometheus cannot scrape meter"}

  - name: no meter to scrape
    interval: 1m
    input_series:
      - {series: 'up{job="meter", instance="a"}', values: 1 stale}
    alert_rule_test:
      - alertname: MeterDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: meter, severity: page}
            exp_annotations: {summary: "Prometheus cannot scrape meter"}

  - name: a database outage
    interval: 1m
    input_series:
      - {series: 'meter_ledger_backlog_age_seconds{job="meter", instance="a"}', values: 0 60 130 0 60+60x6}
    alert_rule_test:
      - {alertname: MeterLedgerBehind, eval_time: 3m}
      - alertname: MeterLedgerBehind
        eval_time: 9m
        exp_alerts:
          - exp_labels: {job: meter, instance: a, severity: warning}
            exp_annotations: {summary: "The ledger is 6m 0s behind the journal"}

  - name: a full disk
    interval: 1m
    input_series:
      - {series: 'meter_journal_failing{job="meter", instance="a"}', values: 0 0 0 1 1}
    alert_rule_test:
      - {alertname: MeterJournalUnwritable, eval_time: 2m}
      - alertname: MeterJournalUnwritable
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: meter, instance: a, severity: page}
            exp_annotations: {summary: "The journal cannot be written"}

  - name: calls relayed without a journal
    interval: 1m
    input_series:
      - {series: 'meter_relayed_without_journal_total{job="meter", instance="a"}', values: 0 0 0 1 1}
    alert_rule_test:
      - {alertname: MeterRelayingWithoutJournal, eval_time: 2m}
      - alertname: MeterRelayingWithoutJournal
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: meter, instance: a, severity: warning}
            exp_annotations: {summary: "Calls were relayed while the journal could not be written"}

  - name: a dropped record
    interval: 1m
    input_series:
      - {series: 'meter_records_dropped_total{job="meter", instance="a"}', values: 0 0 0 1 1}
    alert_rule_test:
      - {alertname: MeterRecordsDropped, eval_time: 2m}
      - alertname: MeterRecordsDropped
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: meter, instance: a, severity: page}
            exp_annotations: {summary: "Calls were lost to the ledger while the journal could not be written"}

  - name: a record set aside
    interval: 1m
    input_series:
      - {series: 'meter_records_set_aside{job="meter", instance="a"}', values: 0 0 0 1 1}
    alert_rule_test:
      - {alertname: MeterRecordsSetAside, eval_time: 2m}
      - alertname: MeterRecordsSetAside
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: meter, instance: a, severity: warning}
            exp_annotations: {summary: "Records that could not be stored are set aside (files: 1)"}

  - name: a process that died
    interval: 1m
    input_series:
      - {series: 'meter_process_restarts_total{job="meter", instance="a"}', values: 0 0 0 1 1}
    alert_rule_test:
      - {alertname: MeterProcessRestarted, eval_time: 2m}
      - alertname: MeterProcessRestarted
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: meter, instance: a, severity: warning}
            exp_annotations: {summary: "One of meter's processes died and was replaced"}

  - name: an unreadable reply
    interval: 1m
    input_series:
      - {series: 'meter_reader_failures_total{job="meter", instance="a"}', values: 0 0 0 1 1}
    alert_rule_test:
      - {alertname: MeterRepliesUnreadable, eval_time: 2m}
      - alertname: MeterRepliesUnreadable
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: meter, instance: a, severity: warning}
            exp_annotations: {summary: "Replies were relayed whose usage meter could not read"}

  - name: calls refused for the journal, but not for bad keys
    interval: 1m
    input_series:
      - {series: 'meter_turned_away_total{job="meter", instance="a", reason="journal"}', values: 0 0 0 1 1}
      - {series: 'meter_turned_away_total{job="meter", instance="a", reason="key"}', values: 0+9x4}
    alert_rule_test:
      - {alertname: MeterCallsRefused, eval_time: 2m}
      - alertname: MeterCallsRefused
        eval_time: 4m
        exp_alerts:
          - exp_labels: {job: meter, instance: a, reason: journal, severity: page}
            exp_annotations: {summary: "Calls got a 503 because the journal could not be written"}

  - name: a crash that interrupts as many calls as the one before
    interval: 1m
    input_series:
      - {series: 'meter_start_time_seconds{job="meter", instance="a"}', values: -9000+0x9 590+0x20}
      - {series: 'meter_requests_total{job="meter", instance="a", model="m", outcome="interrupted"}', values: 3+0x30}
    alert_rule_test:
      - {alertname: MeterCallsInterrupted, eval_time: 9m}
      - alertname: MeterCallsInterrupted
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: meter, instance: a, severity: warning}
            exp_annotations: {summary: "Calls were cut off because meter died or was stopped"}
      - {alertname: MeterCallsInterrupted, eval_time: 26m}

# docs/runbook.md says what to do about each alert, and rules.test.yml has a firing and a quiet case for each.
#
# increase() cannot see what a series counted before its first sample. So where a series began at 0 inside
# the window, because meter started then or the series is new, the rules take its whole value if that is more.
groups:
  - name: meter-upstream
    rules:
      - record: result:meter_generations:increase5m
        expr: |
          sum by (job, model, result) (
            (
              (meter_generations_total and on (job, instance) time() - meter_start_time_seconds < 300)
              or (
                (meter_generations_total unless meter_generations_total offset 5m)
                and on (job, instance) meter_start_time_seconds offset 5m
              )
            )
            unless meter_generations_total < increase(meter_generations_total[5m])
            or increase(meter_generations_total[5m])
          )

      - record: result:meter_generations:increase1h
        expr: |
          sum by (job, model, result) (
            (
              (meter_generations_total and on (job, instance) time() - meter_start_time_seconds < 3600)
              or (
                (meter_generations_total unless meter_generations_total offset 1h)
                and on (job, instance) meter_start_time_seconds offset 1h
              )
            )
            unless meter_generations_total < increase(meter_generations_total[1h])
            or increase(meter_generations_total[1h])
          )

      # Calls that were the caller's own mistake are left out, so that a flood of them cannot hide a storm.
      - record: result:meter_generations:share5m
        expr: |
          result:meter_generations:increase5m{result!="invalid"}
          / ignoring (result) group_left ()
          (sum without (result) (result:meter_generations:increase5m{result!="invalid"}) > 0)

      - record: result:meter_generations:share1h
        expr: |
          result:meter_generations:increase1h{result!="invalid"}
          / ignoring (result) group_left ()
          (sum without (result) (result:meter_generations:increase1h{result!="invalid"}) > 0)

      # An SDK gives a call three tries, so a few overloads page only if the five minutes before had some too.
      - alert: MeterOverloadStorm
        expr: |
          result:meter_generations:share5m{result="overloaded"} > 0.1
          and (
            result:meter_generations:increase5m >= 10
            or (result:meter_generations:increase5m >= 5 and result:meter_generations:increase5m offset 5m > 0)
          )
        for: 1m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.model }} were overloaded in 5 minutes"

      - alert: MeterOverloadSustained
        expr: |
          result:meter_generations:share1h{result="overloaded"} > 0.02
          and result:meter_generations:increase1h >= 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.model }} were overloaded in an hour"

      - alert: MeterRateLimited
        expr: |
          result:meter_generations:share5m{result="rate_limited"} > 0.05
          and result:meter_generations:increase5m >= 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.model }} hit a rate limit"

      - alert: MeterUpstreamFailing
        expr: |
          result:meter_generations:share5m{result="failed"} > 0.1
          and result:meter_generations:increase5m >= 5
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of calls to {{ $labels.model }} failed upstream"

      # A call is counted when it ends, so an API that hangs shows in no counter.
      - alert: MeterUpstreamStalled
        expr: |
          sum by (job) (avg_over_time(meter_stalled_streams[3m]))
          / sum by (job) (avg_over_time(meter_open_streams[3m])) > 0.3
          and sum by (job) (avg_over_time(meter_stalled_streams[3m])) >= 3
        for: 2m
        labels: {severity: page}
        annotations:
          summary: "{{ $value | humanizePercentage }} of open streams have had no answer for over 10 seconds"

      - alert: MeterSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (job, model, le) (rate(meter_time_to_first_token_seconds_bucket[10m]))) > 15
          and sum by (job, model) (increase(meter_time_to_first_token_seconds_count[10m])) >= 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One stream in 20 from {{ $labels.model }} waits over {{ $value | humanizeDuration }} to start"

  - name: meter-spend
    rules:
      - record: job:meter_cost_usd:increase1h
        expr: |
          sum by (job) (
            (
              (meter_cost_usd_total unless meter_cost_usd_total offset 1h)
              and on (job, instance) meter_start_time_seconds offset 1h
            )
            unless meter_cost_usd_total < increase(meter_cost_usd_total[1h])
            or increase(meter_cost_usd_total[1h])
          )

      # Against the dearest hour of the week before, so that an ordinary Monday is no jump.
      # The last line waits for that week to hold a whole hour.
      - alert: MeterSpendJump
        expr: |
          job:meter_cost_usd:increase1h > 10
          and job:meter_cost_usd:increase1h > 3 * max_over_time(job:meter_cost_usd:increase1h[7d] offset 2h)
          and count_over_time(job:meter_cost_usd:increase1h[7d] offset 3h)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The last hour cost ${{ $value | printf "%.2f" }}, over three times any hour of the week before'

      - record: job:meter_max_tokens_endings:share30m
        expr: |
          sum by (job) (increase(meter_stop_reasons_total{stop_reason="max_tokens"}[30m]))
          / (sum by (job) (increase(meter_stop_reasons_total[30m])) > 0)

      - alert: MeterMaxTokensRising
        expr: |
          job:meter_max_tokens_endings:share30m > 0.1
          and sum by (job) (increase(meter_stop_reasons_total{stop_reason="max_tokens"}[30m])) >= 10
          and job:meter_max_tokens_endings:share30m
            > 2 * avg_over_time(job:meter_max_tokens_endings:share30m[1d] offset 1h)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of answers are cut off at max_tokens"

      - alert: MeterUnpricedUsage
        expr: |
          sum by (job, model) (
            increase(meter_unpriced_requests_total[1h]) > 0
            or (meter_unpriced_requests_total > 0 unless meter_unpriced_requests_total offset 1h)
            or (meter_unpriced_requests_total > 0 and on (job, instance) time() - meter_start_time_seconds < 3600)
          )
        labels: {severity: warning}
        annotations:
          summary: "Calls to {{ $labels.model }} have no price, so totals leave them out"

      # Every meter on one ledger reports the same share.
      - alert: MeterBudgetNearlySpent
        expr: max by (job, scope, name, per) (meter_budget_used_ratio) >= 0.8
        labels: {severity: warning}
        annotations:
          summary: >-
            The {{ $labels.scope }} {{ $labels.name }} has spent {{ $value | humanizePercentage }}
            of its budget ({{ $labels.per }})

  - name: meter-health
    rules:
      - alert: MeterDown
        expr: up{job="meter"} == 0 or absent(up{job="meter"})
        for: 2m
        labels: {severity: page}
        annotations:
          summary: Prometheus cannot scrape meter

      - alert: MeterLedgerBehind
        expr: meter_ledger_backlog_age_seconds > 120
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "The ledger is {{ $value | humanizeDuration }} behind the journal"

      - alert: MeterJournalUnwritable
        expr: meter_journal_failing > 0
        for: 30s
        labels: {severity: page}
        annotations:
          summary: The journal cannot be written

      - alert: MeterCallsRefused
        expr: increase(meter_turned_away_total{reason="journal"}[10m]) > 0
        labels: {severity: page}
        annotations:
          summary: Calls got a 503 because the journal could not be written

      - alert: MeterRelayingWithoutJournal
        expr: increase(meter_relayed_without_journal_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Calls were relayed while the journal could not be written

      - alert: MeterRecordsDropped
        expr: increase(meter_records_dropped_total[1h]) > 0
        labels: {severity: page}
        annotations:
          summary: Calls were lost to the ledger while the journal could not be written

      - alert: MeterRecordsSetAside
        expr: meter_records_set_aside > 0
        labels: {severity: warning}
        annotations:
          summary: "Records that could not be stored are set aside (files: {{ $value }})"

      - alert: MeterProcessRestarted
        expr: increase(meter_process_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: One of meter's processes died and was replaced

      # After a crash these are counted before the first scrape, and may equal the count from before it.
      - alert: MeterCallsInterrupted
        expr: |
          sum by (job, instance) (
            increase(meter_requests_total{outcome="interrupted"}[15m]) > 0
            or (
              meter_requests_total{outcome="interrupted"} > 0
              and on (job, instance) time() - meter_start_time_seconds < 900
            )
          )
        labels: {severity: warning}
        annotations:
          summary: Calls were cut off because meter died or was stopped

      - alert: MeterRepliesUnreadable
        expr: increase(meter_reader_failures_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: Replies were relayed whose usage meter could not read

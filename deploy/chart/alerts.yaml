# Prometheus rules. Compose mounts this file; the chart puts its own job's name in it.
groups:
  - name: shardline
    rules:
      - alert: ShardlineRouterDown
        expr: up{job="shardline"} == 0 or absent(up{job="shardline"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A router does not answer Prometheus. {{ $labels.instance }}

      - alert: ShardlineNoGroupReady
        expr: shardline_groups{job="shardline", state="ready"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no ready group. `shardline status` says what is missing."

      - alert: ShardlineGroupNotRecovering
        expr: shardline_groups{job="shardline", state="recovering"} > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A group of {{ $labels.instance }} has not formed again.

      - alert: ShardlineGroupDegraded
        expr: shardline_group_degraded{job="shardline"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Group {{ $labels.group }} has shrunk. `shardline status` names the rank to replace.

      - alert: ShardlineRecoveringOften
        expr: increase(shardline_recoveries_total{job="shardline"}[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps losing ranks. Its log names each, and the cause."

      - alert: ShardlineRequestsFailing
        expr: >-
          sum without (outcome) (rate(shardline_requests_total{job="shardline", outcome="failed"}[5m]))
          / sum without (outcome) (rate(shardline_requests_total{job="shardline"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of the requests to {{ $labels.instance }} fail.

      - alert: ShardlineOverloaded
        expr: rate(shardline_refusals_total{job="shardline", code="RESOURCE_EXHAUSTED"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses requests for lack of room. Add a group."

      - alert: ShardlineQueueSlow
        expr: histogram_quantile(0.9, rate(shardline_queue_seconds_bucket{job="shardline"}[5m])) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A tenth of the requests to {{ $labels.instance }} queue for over 5 s. Add a group.

      - alert: ShardlineCacheTooSmall
        expr: rate(shardline_preemptions_total{job="shardline"}[5m]) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps preempting. Lower --max-num-seqs, or add a group."

      # Ranks finish a step together, so a slow one shows as its peers' time in collectives.
      - alert: ShardlineSlowRank
        expr: >-
          max without (rank) (rate(shardline_collective_wait_seconds_total{job="shardline"}[5m]))
          - ignoring (rank) group_right ()
          rate(shardline_collective_wait_seconds_total{job="shardline"}[5m]) > 0.25
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Rank {{ $labels.rank }} of {{ $labels.group }} keeps a peer waiting a quarter of the time.

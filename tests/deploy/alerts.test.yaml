rule_files: [../../deploy/chart/alerts.yaml]
tests:
  - name: one router has every trouble, and another only passing or slight ones
    interval: 1m
    input_series:
      - series: 'up{job="shardline", instance="well"}'
        values: 1x30
      - series: 'up{job="shardline", instance="sick"}'
        values: 0x30
      - series: 'shardline_groups{job="shardline", instance="well", state="ready"}'
        values: 1x18 0 1x10
      - series: 'shardline_groups{job="shardline", instance="sick", state="ready"}'
        values: 0x30
      - series: 'shardline_groups{job="shardline", instance="well", state="recovering"}'
        values: 0x18 1 0x10
      - series: 'shardline_groups{job="shardline", instance="sick", state="recovering"}'
        values: 1x30
      - series: 'shardline_group_degraded{job="shardline", instance="well", group="a"}'
        values: 0x18 1x2 0x9
      - series: 'shardline_group_degraded{job="shardline", instance="sick", group="a"}'
        values: 1x30
      - series: 'shardline_recoveries_total{job="shardline", instance="well"}'
        values: 0x18 1x11
      - series: 'shardline_recoveries_total{job="shardline", instance="sick"}'
        values: 0+1x30
      - series: 'shardline_requests_total{job="shardline", instance="well", outcome="stop"}'
        values: 0+1000x30
      - series: 'shardline_requests_total{job="shardline", instance="sick", outcome="stop"}'
        values: 0+1000x30
      - series: 'shardline_requests_total{job="shardline", instance="well", outcome="failed"}'
        values: 0+1x30
      - series: 'shardline_requests_total{job="shardline", instance="sick", outcome="failed"}'
        values: 0+50x30
      - series: 'shardline_refusals_total{job="shardline", instance="well", code="RESOURCE_EXHAUSTED"}'
        values: 0x30
      - series: 'shardline_refusals_total{job="shardline", instance="sick", code="RESOURCE_EXHAUSTED"}'
        values: 0+1x30
      - series: 'shardline_refusals_total{job="shardline", instance="well", code="INVALID_ARGUMENT"}'
        values: 0+9x30
      - series: 'shardline_queue_seconds_bucket{job="shardline", instance="well", le="1.0"}'
        values: 0+95x30
      - series: 'shardline_queue_seconds_bucket{job="shardline", instance="sick", le="1.0"}'
        values: 0+50x30
      - series: 'shardline_queue_seconds_bucket{job="shardline", instance="well", le="10.0"}'
        values: 0+100x30
      - series: 'shardline_queue_seconds_bucket{job="shardline", instance="sick", le="10.0"}'
        values: 0+100x30
      - series: 'shardline_queue_seconds_bucket{job="shardline", instance="well", le="+Inf"}'
        values: 0+100x30
      - series: 'shardline_queue_seconds_bucket{job="shardline", instance="sick", le="+Inf"}'
        values: 0+100x30
      - series: 'shardline_preemptions_total{job="shardline", instance="well"}'
        values: 0+1x30
      - series: 'shardline_preemptions_total{job="shardline", instance="sick"}'
        values: 0+60x30
      - series: 'shardline_collective_wait_seconds_total{job="shardline", instance="well", group="a", rank="0"}'
        values: 0+30x30
      - series: 'shardline_collective_wait_seconds_total{job="shardline", instance="sick", group="a", rank="0"}'
        values: 0+30x30
      - series: 'shardline_collective_wait_seconds_total{job="shardline", instance="well", group="a", rank="1"}'
        values: 0+28x30
      - series: 'shardline_collective_wait_seconds_total{job="shardline", instance="sick", group="a", rank="1"}'
        values: 0+2x30
    promql_expr_test:
      - expr: count by (alertname, instance, rank) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {value: 1, labels: '{alertname="ShardlineRouterDown", instance="sick"}'}
          - {value: 1, labels: '{alertname="ShardlineNoGroupReady", instance="sick"}'}
          - {value: 1, labels: '{alertname="ShardlineGroupNotRecovering", instance="sick"}'}
          - {value: 1, labels: '{alertname="ShardlineGroupDegraded", instance="sick"}'}
          - {value: 1, labels: '{alertname="ShardlineRecoveringOften", instance="sick"}'}
          - {value: 1, labels: '{alertname="ShardlineRequestsFailing", instance="sick"}'}
          - {value: 1, labels: '{alertname="ShardlineOverloaded", instance="sick"}'}
          - {value: 1, labels: '{alertname="ShardlineQueueSlow", instance="sick"}'}
          - {value: 1, labels: '{alertname="ShardlineCacheTooSmall", instance="sick"}'}
          - {value: 1, labels: '{alertname="ShardlineSlowRank", instance="sick", rank="1"}'}

  - name: no router is found at all
    interval: 1m
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - {value: 1, labels: '{alertname="ShardlineRouterDown"}'}

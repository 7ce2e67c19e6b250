# For `promtool test rules`: each alert fires on its fault, and none fires on a healthy cluster.
rule_files: [../../plugins/prometheus/rules.yml]
evaluation_interval: 5m
tests:
  - name: healthy, with one partition whose agents are all gone and one that is empty
    interval: 5m
    input_series:
      - {series: 'up{job="gputrim"}', values: 1x70}
      - {series: gputrim_last_look_timestamp_seconds, values: 0+300x70}
      - {series: 'gputrim_node_last_sample_timestamp_seconds{node="n1"}', values: 0+300x70}
      - {series: 'gputrim_gpu_info{node="n1", gpu="0"}', values: 1x70}
      - {series: 'gputrim_errors_total{step="look"}', values: 0 1x69}
      - {series: 'gputrim_allocated_gpus{partition="gpu", use="effective"}', values: 6x20 0x20 6x28}
      - {series: 'gputrim_allocated_gpus{partition="gpu", use="wasted"}', values: 2x20 8x20 2x28}
      - {series: 'gputrim_allocated_gpus{partition="mig", use="effective"}', values: 0x70}
      - {series: 'gputrim_allocated_gpus{partition="mig", use="wasted"}', values: 0x70}
      - {series: 'gputrim_allocated_gpus{partition="mig", use="not_measured"}', values: 8x70}
      - {series: gputrim_memory_bound_miss_ratio, values: 0.05x70}
      - {series: gputrim_memory_bounds_missed_total, values: 0 1x69}
      - {series: gputrim_trimming_suspended, values: 0x70}
      - {series: gputrim_idle_release_halted, values: 0x70}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[6h])
        eval_time: 345m

  - name: everything is wrong
    interval: 5m
    input_series:
      - {series: 'up{job="gputrim"}', values: 0x70}
      - {series: gputrim_last_look_timestamp_seconds, values: 0x70}
      - {series: 'gputrim_node_last_sample_timestamp_seconds{node="n1"}', values: 0+300x70}
      - {series: 'gputrim_node_last_sample_timestamp_seconds{node="n2"}', values: 600x70}
      - {series: 'gputrim_errors_total{step="save"}', values: 0+10x70}
      - {series: 'gputrim_allocated_gpus{partition="gpu", use="effective"}', values: 1x70}
      - {series: 'gputrim_allocated_gpus{partition="gpu", use="wasted"}', values: 7x70}
      - {series: gputrim_memory_bound_miss_ratio, values: 0.05x70}
      - {series: gputrim_memory_bounds_missed_total, values: 0+1x70}
      - {series: gputrim_trimming_suspended, values: 1x70}
      - {series: gputrim_idle_release_halted, values: 0x70}
      - {series: gputrim_blind_nodes, values: 1x70}
    promql_expr_test:
      - expr: sum by (alertname, node, partition) (ALERTS{alertstate="firing"})
        eval_time: 5h
        exp_samples:
          - {labels: '{alertname="GputrimDown"}', value: 1}
          - {labels: '{alertname="GputrimCannotSeeScheduler"}', value: 1}
          - {labels: '{alertname="GputrimFailing"}', value: 1}
          - {labels: '{alertname="GputrimTelemetryGone", node="n2"}', value: 1}
          - {labels: '{alertname="GputrimGpusUnread", node="n1"}', value: 1}
          - {labels: '{alertname="GputrimTelemetryDoubtful"}', value: 1}
          - {labels: '{alertname="GputrimLowUtilization", partition="gpu"}', value: 1}
          - {labels: '{alertname="GputrimPredictionsMiss"}', value: 1}
          - {labels: '{alertname="GputrimTrimmingSuspended"}', value: 1}

  - name: nothing scrapes it
    promql_expr_test:
      - expr: sum by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="GputrimDown"}', value: 1}

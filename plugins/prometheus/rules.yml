# Alerts for gputrim. Scrape it with job_name: gputrim; docs/metrics.md has an example.
groups:
  - name: gputrim
    rules:
      - alert: GputrimDown
        expr: up{job="gputrim"} == 0 or absent(up{job="gputrim"})
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The gputrim service does not answer.
          description: Jobs run as they asked, and nothing is trimmed or released until it is back.

      - alert: GputrimCannotSeeScheduler
        expr: time() - gputrim_last_look_timestamp_seconds > 300
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The scheduler does not answer gputrim.
          description: Nothing is decided meanwhile. Run gputrim doctor on {{ $labels.instance }}.

      - alert: GputrimFailing
        expr: increase(gputrim_errors_total[10m]) > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The step {{ $labels.step }} of gputrim keeps failing.
          description: The service's log names the cause.

      - alert: GputrimTelemetryGone
        expr: time() - gputrim_node_last_sample_timestamp_seconds > 300
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: No GPU samples come from {{ $labels.node }}.
          description: Its jobs count as not measured. Check gputrim-agent there.

      - alert: GputrimGpusUnread
        expr: time() - gputrim_node_last_sample_timestamp_seconds < 300 unless on (instance, node) gputrim_gpu_info
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The agent on {{ $labels.node }} runs, but reads no GPU.
          description: Its jobs count as not measured. The agent's log names the cause.

      - alert: GputrimTelemetryDoubtful
        expr: gputrim_idle_release_halted == 1 or gputrim_contradicted_jobs > 0 or gputrim_blind_nodes > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: GPU readings contradict each other or the scheduler.
          description: Many jobs fell silent together, counters disagree, or an agent finds no job.

      # Time that was not measured is left out, so a dead agent does not read as an idle GPU.
      - alert: GputrimLowUtilization
        expr: |
          sum without (use) (avg_over_time(gputrim_allocated_gpus{use="effective"}[30m]))
            / (sum without (use) (avg_over_time(gputrim_allocated_gpus{use!="not_measured"}[30m])) >= 1)
            < 0.3
        for: 4h
        labels:
          severity: warning
        annotations:
          summary: Allocated GPUs have been under 30% effective for four hours.
          description: Run gputrim top to see whose they are.

      - alert: GputrimPredictionsMiss
        expr: gputrim_memory_bound_miss_ratio > 0.01 and increase(gputrim_memory_bounds_missed_total[1d]) > 2
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Over 1% of recent runs went over their predicted GPU memory.
          description: Those that were trimmed ran again as they asked.

      - alert: GputrimTrimmingSuspended
        expr: gputrim_trimming_suspended == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: gputrim has stopped trimming, because too many predictions missed.
          description: It starts again by itself once they are back within predict.miss_budget.

groups:
  - name: autotune
    rules:
      - alert: AutotuneChampionRegressed
        expr: max by (model, aspect) (autotune_champion_regressed) == 1
        labels: {severity: critical}
        annotations:
          summary: The champion of {{ $labels.model }} has regressed in {{ $labels.aspect }}.
          description: "`autotune status` has the figures, and `autotune rollback` restores the last champion."
      - alert: AutotuneJobParked
        expr: max by (model, kind) (autotune_job_parked) == 1
        labels: {severity: warning}
        annotations:
          summary: A {{ $labels.kind }} of {{ $labels.model }} keeps failing.
          description: "`autotune status` has the cause."
      - alert: AutotuneWatchFailing
        expr: autotune_watch_problems > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A watched model cannot be looked up.
          description: The daemon's log has the cause, as the event watch_failed.
      - alert: AutotuneDaemonDown
        expr: up{job="autotune"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The daemon or its queue does not answer.

# Prometheus's alerts for sparsekv. Test them with: promtool test rules alerts_test.yaml
groups:
  - name: sparsekv
    rules:
      - alert: SparsekvDown
        expr: up{job="sparsekv"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is down, is still recovering, or refuses the scrape's token."

      - alert: SparsekvCallsFailing
        # The other codes are a client's mistakes, or retries during a restart or a failover.
        expr: >
          sum without (method) (
            rate(sparsekv_calls_total{code=~"DATA_LOSS|INTERNAL|RESOURCE_EXHAUSTED|UNKNOWN"}[5m])
          ) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Calls to {{ $labels.instance }} keep failing with {{ $labels.code }}."

      - alert: SparsekvBackgroundTaskFailing
        expr: sparsekv_background_failing == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The task {{ $labels.task }} keeps failing on {{ $labels.instance }}. Its log has the cause."

      - alert: SparsekvSaveIsOld
        expr: sparsekv_last_save_age_seconds > 24 * 3600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has committed no save for a day."

      - alert: SparsekvCopiesMissing
        # Only the primary, so that each share alerts once, and a spare never.
        expr: >
          sparsekv_copies_in_sync < sparsekv_copies_wanted
          and ignoring (role) sparsekv_role{role="primary"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The share of {{ $labels.instance }} lacks a copy. Add a spare, if none is syncing."

      - alert: SparsekvEtcdUnreachable
        expr: sparsekv_etcd_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot reach etcd, so it cannot fail over."

      - alert: SparsekvBackupLagging
        expr: sparsekv_backup_lag_seconds > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is slow to apply its log, and a failover would wait for it."

      - alert: SparsekvBackupsDropped
        expr: increase(sparsekv_backups_dropped_total[1h]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps dropping backups. Check their disks and the network."

      - alert: SparsekvCopyDiffered
        expr: increase(sparsekv_rebuilds_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The rows of {{ $labels.instance }} differed from its primary's. Check both machines' memory."

      - alert: SparsekvFollowerStale
        expr: sparsekv_follower_staleness_seconds > 600
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has lacked the latest save for ten minutes."

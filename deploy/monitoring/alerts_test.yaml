# Unit tests of alerts.yaml. In each, the instance a must alert, but not too soon, and no other may.
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  # A restart and another job's target do not alert.
  - interval: 1m
    input_series:
      - {series: 'up{job="sparsekv", instance="a"}', values: 0x20}
      - {series: 'up{job="sparsekv", instance="b"}', values: 1 1 1 1 0 0 0 1x10}
      - {series: 'up{job="other", instance="c"}', values: 0x20}
    alert_rule_test:
      - {alertname: SparsekvDown, eval_time: 4m, exp_alerts: []}
      - alertname: SparsekvDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, job: sparsekv, severity: critical}
            exp_annotations:
              summary: "a is down, is still recovering, or refuses the scrape's token."

  # A client's mistakes, and one burst of errors, do not alert.
  - interval: 1m
    input_series:
      - {series: 'sparsekv_calls_total{instance="a", method="Write", code="DATA_LOSS"}', values: 0+5x20}
      - {series: 'sparsekv_calls_total{instance="a", method="Read", code="DATA_LOSS"}', values: 0+5x20}
      - {series: 'sparsekv_calls_total{instance="a", method="Read", code="NOT_FOUND"}', values: 0+5x20}
      - {series: 'sparsekv_calls_total{instance="b", method="Read", code="INTERNAL"}', values: 0 9x20}
    alert_rule_test:
      - {alertname: SparsekvCallsFailing, eval_time: 9m, exp_alerts: []}
      - alertname: SparsekvCallsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, code: DATA_LOSS, severity: critical}
            exp_annotations:
              summary: "Calls to a keep failing with DATA_LOSS."

  # A task that works again does not alert.
  - interval: 1m
    input_series:
      - {series: 'sparsekv_background_failing{instance="a", task="eviction"}', values: 1x10}
      - {series: 'sparsekv_background_failing{instance="a", task="cleanup"}', values: 1 1 0x10}
    alert_rule_test:
      - {alertname: SparsekvBackgroundTaskFailing, eval_time: 4m, exp_alerts: []}
      - alertname: SparsekvBackgroundTaskFailing
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, task: eviction, severity: critical}
            exp_annotations:
              summary: "The task eviction keeps failing on a. Its log has the cause."

  # A new save resets the age.
  - interval: 1m
    input_series:
      - {series: 'sparsekv_last_save_age_seconds{instance="a"}', values: 86300+60x5}
      - {series: 'sparsekv_last_save_age_seconds{instance="b"}', values: 86300 86360 0+60x5}
    alert_rule_test:
      - {alertname: SparsekvSaveIsOld, eval_time: 1m, exp_alerts: []}
      - alertname: SparsekvSaveIsOld
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "a has committed no save for a day."

  # a is a primary that lacks a copy, b is syncing from it, and c is a primary with all its copies.
  - interval: 1m
    input_series:
      - {series: 'sparsekv_role{instance="a", role="primary"}', values: 1x20}
      - {series: 'sparsekv_copies_in_sync{instance="a"}', values: 1x20}
      - {series: 'sparsekv_copies_wanted{instance="a"}', values: 2x20}
      - {series: 'sparsekv_role{instance="b", role="primary"}', values: 0x20}
      - {series: 'sparsekv_copies_in_sync{instance="b"}', values: 1x20}
      - {series: 'sparsekv_copies_wanted{instance="b"}', values: 2x20}
      - {series: 'sparsekv_role{instance="c", role="primary"}', values: 1x20}
      - {series: 'sparsekv_copies_in_sync{instance="c"}', values: 2x20}
      - {series: 'sparsekv_copies_wanted{instance="c"}', values: 2x20}
    alert_rule_test:
      - {alertname: SparsekvCopiesMissing, eval_time: 14m, exp_alerts: []}
      - alertname: SparsekvCopiesMissing
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The share of a lacks a copy. Add a spare, if none is syncing."

  # One failed call does not alert.
  - interval: 1m
    input_series:
      - {series: 'sparsekv_etcd_up{instance="a"}', values: 0x5}
      - {series: 'sparsekv_etcd_up{instance="b"}', values: 1 1 1 0 1}
    alert_rule_test:
      - {alertname: SparsekvEtcdUnreachable, eval_time: 1m, exp_alerts: []}
      - alertname: SparsekvEtcdUnreachable
        eval_time: 3m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "a cannot reach etcd, so it cannot fail over."

  # A short lag does not alert.
  - interval: 1m
    input_series:
      - {series: 'sparsekv_backup_lag_seconds{instance="a"}', values: 30x20}
      - {series: 'sparsekv_backup_lag_seconds{instance="b"}', values: 0.5x20}
    alert_rule_test:
      - {alertname: SparsekvBackupLagging, eval_time: 9m, exp_alerts: []}
      - alertname: SparsekvBackupLagging
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "a is slow to apply its log, and a failover would wait for it."

  # One drop does not alert, whatever came before.
  - interval: 1m
    input_series:
      - {series: 'sparsekv_backups_dropped_total{instance="a"}', values: 0x60 1 2 3 4 5}
      - {series: 'sparsekv_backups_dropped_total{instance="b"}', values: 7x60 8x5}
    alert_rule_test:
      - {alertname: SparsekvBackupsDropped, eval_time: 62m, exp_alerts: []}
      - alertname: SparsekvBackupsDropped
        eval_time: 65m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "a keeps dropping backups. Check their disks and the network."

  # An old rebuild does not alert.
  - interval: 1m
    input_series:
      - {series: 'sparsekv_rebuilds_total{instance="a"}', values: 0 0 0 1 1}
      - {series: 'sparsekv_rebuilds_total{instance="b"}', values: 1x5}
    alert_rule_test:
      - {alertname: SparsekvCopyDiffered, eval_time: 2m, exp_alerts: []}
      - alertname: SparsekvCopyDiffered
        eval_time: 4m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The rows of a differed from its primary's. Check both machines' memory."

  # A follower that catches up does not alert.
  - interval: 1m
    input_series:
      - {series: 'sparsekv_follower_staleness_seconds{instance="a"}', values: 0+60x15}
      - {series: 'sparsekv_follower_staleness_seconds{instance="b"}', values: 0+60x8 0x6}
    alert_rule_test:
      - {alertname: SparsekvFollowerStale, eval_time: 9m, exp_alerts: []}
      - alertname: SparsekvFollowerStale
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "a has lacked the latest save for ten minutes."

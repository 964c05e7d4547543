# List this under rule_files in prometheus.yml. It expects one job for each cluster, with a name that
# starts with "hayase". docs/operations.md says what to do about each alert.
groups:
  - name: hayase
    rules:
      - alert: HayaseDown
        expr: up{job=~"hayase.*"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer scrapes"}
      - alert: HayaseNotReady
        expr: hayase_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is not ready; /readyz says why"}
      - alert: HayaseRestarting
        expr: changes(process_start_time_seconds{job=~"hayase.*"}[15m]) > 2
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} keeps restarting"}
      - alert: HayaseNoController
        expr: count by (job) (hayase_build_info) unless sum by (job) (hayase_quorum_is_controller) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.job }} has no controller, so nothing can fail over"}
      - alert: HayaseOfflinePartitions
        expr: max by (job) (hayase_partitions_offline) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} partitions of {{ $labels.job }} have no leader"}
      - alert: HayaseUnderMinIsr
        expr: hayase_partitions_under_min_isr > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} partitions on {{ $labels.instance }} refuse acks=all"}
      - alert: HayaseUnderReplicated
        expr: hayase_partitions_under_replicated > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} partitions on {{ $labels.instance }} lack an in-sync replica"}
      - alert: HayaseIsrFlapping
        expr: increase(hayase_isr_shrinks_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Followers of {{ $labels.instance }} keep falling out of sync"}
      - alert: HayaseFailedLogs
        expr: hayase_failed_logs > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} logs on {{ $labels.instance }} are out of service"}
      - alert: HayaseDirectoryOffline
        expr: hayase_directory_offline == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.directory }} on {{ $labels.instance }} is offline"}
      - alert: HayaseRemoteStoreFailing
        expr: rate(hayase_remote_errors_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "The remote store fails for {{ $labels.instance }}, whose disk fills meanwhile"}
      - alert: HayaseStorageErrors
        expr: rate(hayase_request_errors_total{error="KAFKA_STORAGE_ERROR"}[5m]) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.api }} requests fail on the disk of {{ $labels.instance }}"}
      - alert: HayaseDiskFilling
        expr: >-
          hayase_disk_free_bytes / hayase_disk_size_bytes < 0.1
          or predict_linear(hayase_disk_free_bytes[1h], 4 * 3600) < 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.directory }} on {{ $labels.instance }} is 90% full, or will be full in 4 hours"}
      - alert: HayaseShardStuck
        expr: hayase_shard_up == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} does not answer"}
      - alert: HayaseShardSaturated
        expr: rate(hayase_shard_cpu_seconds_total[5m]) > 0.9
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Shard {{ $labels.shard }} of {{ $labels.instance }} has no time to spare"}
      - alert: HayaseSlowProduce
        expr: >-
          histogram_quantile(0.99, rate(hayase_request_duration_seconds_bucket{api="Produce"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One write in a hundred to {{ $labels.instance }} takes over a second"}
      - alert: HayaseFewDescriptors
        expr: process_open_fds{job=~"hayase.*"} / process_max_fds > 0.7
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is near its limit on open files"}
      - alert: HayaseRefusingConnections
        expr: rate(hayase_refused_connections_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is at a limit on connections"}
      - alert: HayaseOutOfBudget
        expr: rate(hayase_evicted_connections_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} closes slow clients to free memory"}
      - alert: HayaseFailedLogins
        expr: rate(hayase_failed_handshakes_total[5m]) > 1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "TLS handshakes or logins keep failing on {{ $labels.instance }}"}
      - alert: HayaseGroupFallingBehind
        expr: hayase_group_lag_records > 100000 and deriv(hayase_group_lag_records[15m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Group {{ $labels.group }} is falling behind on {{ $labels.topic }}"}
      - alert: HayaseGroupLate
        expr: hayase_group_lag_seconds > 900 and delta(hayase_group_lag_seconds[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Group {{ $labels.group }} is {{ $value | humanizeDuration }} behind on {{ $labels.topic }}"}
      - alert: HayaseMembersExpiring
        expr: increase(hayase_group_expired_members_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Members of groups on {{ $labels.instance }} keep timing out"}
      - alert: HayaseRebalanceStorm
        expr: sum without (type, cause) (rate(hayase_group_rebalances_total[5m])) > 0.2
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Groups on {{ $labels.instance }} keep rebalancing"}
      - alert: HayaseHangingTransaction
        expr: hayase_partitions_with_hanging_transactions > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $value }} partitions on {{ $labels.instance }} hold read_committed consumers back"}
      - alert: HayaseTransactionsTimingOut
        expr: increase(hayase_transaction_timeouts_total[10m]) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Transactions on {{ $labels.instance }} keep timing out"}
      - alert: HayaseFollowerLagging
        expr: max by (job, follower) (hayase_follower_lag_seconds) > 10
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Broker {{ $labels.follower }} of {{ $labels.job }} does not catch up with its leaders"}
      - alert: HayaseSlowSyncs
        expr: histogram_quantile(0.99, rate(hayase_sync_duration_seconds_bucket[5m])) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "One sync in a hundred on {{ $labels.instance }} takes over half a second"}
      - alert: HayaseJournalFull
        expr: rate(hayase_journal_overflows_total[5m]) > 0.01 * rate(hayase_journal_appends_total[5m])
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The journal of {{ $labels.instance }} has no room, so logs are synced singly"}
      - alert: HayaseCompactionFailing
        expr: increase(hayase_compaction_errors_total[30m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} cannot compact a log"}
      - alert: HayaseDamageFound
        expr: increase(hayase_log_damage_found_total[1h]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has found damage in a log"}
      - alert: HayaseUploadsBehind
        expr: >-
          sum without (topic, partition) (min_over_time(hayase_remote_copy_lag_bytes[30m])) > 10 * 2 ^ 30
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Over 10 GiB on {{ $labels.instance }} wait for the remote store"}

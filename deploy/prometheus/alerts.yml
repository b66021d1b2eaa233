# Alerts for Tiercel sidecars. docs/monitoring.md says what to do about each.
# Only TiercelDown depends on the scrape job's name.
groups:
  - name: tiercel
    rules:
      - alert: TiercelDown
        expr: up{job=~".*tiercel.*"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, so nothing is tiered or read back."

      - alert: TiercelDataDamaged
        expr: increase(tiercel_data_loss_errors_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} met damaged data. Its log names the file or object."

      - alert: TiercelSegmentsMissing
        expr: increase(tiercel_remote_fetch_missing_total[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} was asked for a segment that its store does not have. tiercel status names it."

      - alert: TiercelLogsOffline
        expr: tiercel_log_offline_partitions > 0 or tiercel_log_dir_offline == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has a hosted log or a log directory offline."

      - alert: TiercelDiskFilling
        expr: |
          tiercel_log_dir_free_bytes / tiercel_log_dir_capacity_bytes < 0.05
          or
          (tiercel_log_dir_free_bytes / tiercel_log_dir_capacity_bytes < 0.25
            and predict_linear(tiercel_log_dir_free_bytes[1h], 4 * 3600) < 0)
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.dir }} on {{ $labels.instance }} is nearly full, or will be within 4 hours."

      - alert: TiercelStoreUnavailable
        expr: avg_over_time(tiercel_store_available[5m]) < 0.5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot use its store."

      - alert: TiercelStoreRequestsFailing
        expr: |
          sum without (operation, result) (rate(tiercel_store_requests_total{result=~"denied|unavailable|error"}[10m]))
          / sum without (operation, result) (rate(tiercel_store_requests_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of the requests from {{ $labels.instance }} to its store fail."

      - alert: TiercelCopiesFailing
        expr: increase(tiercel_remote_copy_errors_total[10m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Copies of {{ $labels.topic }} keep failing on {{ $labels.instance }}."

      - alert: TiercelTailOverdue
        expr: tiercel_tail_overdue_seconds > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Records of {{ $labels.topic }} are only on the disk of {{ $labels.instance }}, for longer than remote.tail.ms."

      - alert: TiercelTailFailing
        expr: tiercel_tail_failing == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot write, check or trim its journal. tiercel status says why."

      - alert: TiercelCopyLag
        expr: tiercel_remote_copy_lag_seconds > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A segment of {{ $labels.topic }} on {{ $labels.instance }} has waited over an hour to be copied."

      - alert: TiercelRemoteReadsFailing
        expr: rate(tiercel_remote_fetch_errors_total[5m]) / rate(tiercel_remote_fetch_requests_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of the remote reads of {{ $labels.topic }} fail on {{ $labels.instance }}."

      - alert: TiercelDeletesStuck
        expr: tiercel_remote_delete_lag_segments > 0 unless increase(tiercel_remote_delete_bytes_total[30m]) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Deletes of {{ $labels.topic }} on {{ $labels.instance }} are accepted but not carried out."

      - alert: TiercelPartitionsFailing
        expr: tiercel_failing_partitions > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "tiercel status shows an error for {{ $labels.topic }} on {{ $labels.instance }}."

      - alert: TiercelKafkaTieringBehind
        expr: max by (job, topic) (tiercel_cluster_lag_seconds) > 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Kafka has tiered nothing of a partition of {{ $labels.topic }} for an hour, though closed segments wait."

      - alert: TiercelClusterSnapshotStale
        expr: tiercel_cluster_snapshot_age_seconds > 1800
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not recorded its Kafka cluster in full for 30 minutes."

      - alert: TiercelOtherCluster
        expr: tiercel_cluster_mismatch == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} points at the prefix of another Kafka cluster."

      - alert: TiercelDescriptorsLow
        expr: process_open_fds / process_max_fds > 0.8 and on (job, instance) tiercel_build_info
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} uses over 80% of its file descriptors."

      - alert: TiercelKafkaRequestsFailing
        expr: increase(tiercel_kafka_failures_total{cause="outage"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Kafka clients of {{ $labels.instance }} keep getting errors that they can only retry."

      - alert: TiercelKafkaClientsDropped
        expr: increase(tiercel_kafka_dropped_connections_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps closing the connections of Kafka clients: {{ $labels.reason }}."

      - alert: TiercelOffsetCommitsFailing
        expr: increase(tiercel_kafka_offset_commit_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Consumer groups keep failing to commit their offsets on {{ $labels.instance }}."

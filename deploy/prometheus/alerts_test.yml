# promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: 'TiercelDown: a restart and another job do not count'
    interval: 1m
    input_series:
      - {series: 'up{job="tiercel",instance="bad"}', values: 0x20}
      - {series: 'up{job="tiercel",instance="restarted"}', values: 1 0 0 1x20}
      - {series: 'up{job="node",instance="other"}', values: 0x20}
    alert_rule_test:
      - {alertname: TiercelDown, eval_time: 4m}
      - alertname: TiercelDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: tiercel, instance: bad}
            exp_annotations: {summary: "bad does not answer, so nothing is tiered or read back."}

  - name: 'TiercelDataDamaged: one error is enough'
    interval: 1m
    input_series:
      - {series: 'tiercel_data_loss_errors_total{job="tiercel",instance="bad"}', values: 0x5 1x20}
      - {series: 'tiercel_data_loss_errors_total{job="tiercel",instance="good"}', values: 0x25}
    alert_rule_test:
      - {alertname: TiercelDataDamaged, eval_time: 5m}
      - alertname: TiercelDataDamaged
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: tiercel, instance: bad}
            exp_annotations: {summary: "bad met damaged data. Its log names the file or object."}

  - name: 'TiercelSegmentsMissing: one read is enough'
    interval: 1m
    input_series:
      - {series: 'tiercel_remote_fetch_missing_total{job="tiercel",instance="bad"}', values: 0x5 1x20}
      - {series: 'tiercel_remote_fetch_missing_total{job="tiercel",instance="good"}', values: 0x25}
    alert_rule_test:
      - {alertname: TiercelSegmentsMissing, eval_time: 5m}
      - alertname: TiercelSegmentsMissing
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, job: tiercel, instance: bad}
            exp_annotations: {summary: "bad was asked for a segment that its store does not have. tiercel status names it."}

  - name: 'TiercelLogsOffline: a log or a directory'
    interval: 1m
    input_series:
      - {series: 'tiercel_log_offline_partitions{job="tiercel",instance="bad"}', values: 0x5 2x10}
      - {series: 'tiercel_log_offline_partitions{job="tiercel",instance="good"}', values: 0x15}
      - {series: 'tiercel_log_dir_offline{job="tiercel",instance="disk",dir="/d"}', values: 0x5 1x10}
      - {series: 'tiercel_log_dir_offline{job="tiercel",instance="good",dir="/d"}', values: 0x15}
    alert_rule_test:
      - {alertname: TiercelLogsOffline, eval_time: 5m}
      - alertname: TiercelLogsOffline
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: tiercel, instance: bad}
            exp_annotations: {summary: "bad has a hosted log or a log directory offline."}
          - exp_labels: {severity: critical, job: tiercel, instance: disk, dir: /d}
            exp_annotations: {summary: "disk has a hosted log or a log directory offline."}

  - name: 'TiercelDiskFilling: full or filling, but not steady or roomy'
    interval: 1m
    input_series:
      - {series: 'tiercel_log_dir_free_bytes{job="tiercel",instance="full",dir="/d"}', values: 40x60}
      - {series: 'tiercel_log_dir_capacity_bytes{job="tiercel",instance="full",dir="/d"}', values: 1000x60}
      - {series: 'tiercel_log_dir_free_bytes{job="tiercel",instance="filling",dir="/d"}', values: 240-2x60}
      - {series: 'tiercel_log_dir_capacity_bytes{job="tiercel",instance="filling",dir="/d"}', values: 1000x60}
      - {series: 'tiercel_log_dir_free_bytes{job="tiercel",instance="steady",dir="/d"}', values: 200x60}
      - {series: 'tiercel_log_dir_capacity_bytes{job="tiercel",instance="steady",dir="/d"}', values: 1000x60}
      - {series: 'tiercel_log_dir_free_bytes{job="tiercel",instance="roomy",dir="/d"}', values: 900-5x60}
      - {series: 'tiercel_log_dir_capacity_bytes{job="tiercel",instance="roomy",dir="/d"}', values: 1000x60}
    alert_rule_test:
      - {alertname: TiercelDiskFilling, eval_time: 9m}
      - alertname: TiercelDiskFilling
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: tiercel, instance: full, dir: /d}
            exp_annotations: {summary: "/d on full is nearly full, or will be within 4 hours."}
          - exp_labels: {severity: critical, job: tiercel, instance: filling, dir: /d}
            exp_annotations: {summary: "/d on filling is nearly full, or will be within 4 hours."}

  - name: 'TiercelStoreUnavailable: one good answer does not hide an outage'
    interval: 1m
    input_series:
      - {series: 'tiercel_store_available{job="tiercel",instance="bad"}', values: 1x5 0x5 1 0x10}
      - {series: 'tiercel_store_available{job="tiercel",instance="blip"}', values: 1x5 0 1x20}
    alert_rule_test:
      - {alertname: TiercelStoreUnavailable, eval_time: 10m}
      - alertname: TiercelStoreUnavailable
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: critical, job: tiercel, instance: bad}
            exp_annotations: {summary: "bad cannot use its store."}

  - name: 'TiercelStoreRequestsFailing: a missing object is no failure'
    interval: 1m
    input_series:
      - {series: 'tiercel_store_requests_total{job="tiercel",instance="bad",operation="get",result="ok"}', values: 0+10x30}
      - {series: 'tiercel_store_requests_total{job="tiercel",instance="bad",operation="put",result="denied"}', values: 0+5x30}
      - {series: 'tiercel_store_requests_total{job="tiercel",instance="good",operation="get",result="not_found"}', values: 0+100x30}
      - {series: 'tiercel_store_requests_total{job="tiercel",instance="good",operation="get",result="unavailable"}', values: 0+1x30}
    alert_rule_test:
      - {alertname: TiercelStoreRequestsFailing, eval_time: 10m}
      - alertname: TiercelStoreRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, instance: bad}
            exp_annotations: {summary: "Over 10% of the requests from bad to its store fail."}

  - name: 'TiercelCopiesFailing: one failure passes'
    interval: 1m
    input_series:
      - {series: 'tiercel_remote_copy_errors_total{job="tiercel",instance="bad",topic="t"}', values: 0+2x30}
      - {series: 'tiercel_remote_copy_errors_total{job="tiercel",instance="once",topic="t"}', values: 0 1x30}
    alert_rule_test:
      - {alertname: TiercelCopiesFailing, eval_time: 14m}
      - alertname: TiercelCopiesFailing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, instance: bad, topic: t}
            exp_annotations: {summary: "Copies of t keep failing on bad."}

  - name: 'TiercelCopyLag: an hour'
    interval: 1m
    input_series:
      - {series: 'tiercel_remote_copy_lag_seconds{job="tiercel",instance="bad",topic="t"}', values: 0+60x90}
      - {series: 'tiercel_remote_copy_lag_seconds{job="tiercel",instance="good",topic="t"}', values: 600x90}
    alert_rule_test:
      - {alertname: TiercelCopyLag, eval_time: 60m}
      - alertname: TiercelCopyLag
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, instance: bad, topic: t}
            exp_annotations: {summary: "A segment of t on bad has waited over an hour to be copied."}

  - name: 'TiercelRemoteReadsFailing: a share of the reads, and not when idle'
    interval: 1m
    input_series:
      - {series: 'tiercel_remote_fetch_errors_total{job="tiercel",instance="bad",topic="t"}', values: 0+10x30}
      - {series: 'tiercel_remote_fetch_requests_total{job="tiercel",instance="bad",topic="t"}', values: 0+100x30}
      - {series: 'tiercel_remote_fetch_errors_total{job="tiercel",instance="good",topic="t"}', values: 0+1x30}
      - {series: 'tiercel_remote_fetch_requests_total{job="tiercel",instance="good",topic="t"}', values: 0+100x30}
      - {series: 'tiercel_remote_fetch_errors_total{job="tiercel",instance="idle",topic="t"}', values: 0x30}
      - {series: 'tiercel_remote_fetch_requests_total{job="tiercel",instance="idle",topic="t"}', values: 0x30}
    alert_rule_test:
      - {alertname: TiercelRemoteReadsFailing, eval_time: 9m}
      - alertname: TiercelRemoteReadsFailing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, instance: bad, topic: t}
            exp_annotations: {summary: "Over 5% of the remote reads of t fail on bad."}

  - name: 'TiercelDeletesStuck: a backlog that moves is not stuck'
    interval: 1m
    input_series:
      - {series: 'tiercel_remote_delete_lag_segments{job="tiercel",instance="bad",topic="t"}', values: 3x90}
      - {series: 'tiercel_remote_delete_bytes_total{job="tiercel",instance="bad",topic="t"}', values: 0x90}
      - {series: 'tiercel_remote_delete_lag_segments{job="tiercel",instance="busy",topic="t"}', values: 3x90}
      - {series: 'tiercel_remote_delete_bytes_total{job="tiercel",instance="busy",topic="t"}', values: 0+1000x90}
    alert_rule_test:
      - {alertname: TiercelDeletesStuck, eval_time: 59m}
      - alertname: TiercelDeletesStuck
        eval_time: 65m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, instance: bad, topic: t}
            exp_annotations: {summary: "Deletes of t on bad are accepted but not carried out."}

  - name: 'TiercelPartitionsFailing: an error that clears passes'
    interval: 1m
    input_series:
      - {series: 'tiercel_failing_partitions{job="tiercel",instance="bad",topic="t"}', values: 1x40}
      - {series: 'tiercel_failing_partitions{job="tiercel",instance="healed",topic="t"}', values: 1x10 0x30}
    alert_rule_test:
      - {alertname: TiercelPartitionsFailing, eval_time: 29m}
      - alertname: TiercelPartitionsFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, instance: bad, topic: t}
            exp_annotations: {summary: "tiercel status shows an error for t on bad."}

  - name: 'TiercelDescriptorsLow: only sidecars'
    interval: 1m
    input_series:
      - {series: 'process_open_fds{job="tiercel",instance="bad"}', values: 900x20}
      - {series: 'process_max_fds{job="tiercel",instance="bad"}', values: 1024x20}
      - {series: 'process_open_fds{job="tiercel",instance="good"}', values: 100x20}
      - {series: 'process_max_fds{job="tiercel",instance="good"}', values: 1024x20}
      - {series: 'process_open_fds{job="tiercel",instance="other"}', values: 900x20}
      - {series: 'process_max_fds{job="tiercel",instance="other"}', values: 1024x20}
      - {series: 'tiercel_build_info{job="tiercel",instance="bad",version="v1"}', values: 1x20}
      - {series: 'tiercel_build_info{job="tiercel",instance="good",version="v1"}', values: 1x20}
    alert_rule_test:
      - {alertname: TiercelDescriptorsLow, eval_time: 9m}
      - alertname: TiercelDescriptorsLow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, instance: bad}
            exp_annotations: {summary: "bad uses over 80% of its file descriptors."}

  - name: 'TiercelKafkaRequestsFailing: a short outage passes'
    interval: 1m
    input_series:
      - {series: 'tiercel_kafka_failures_total{job="tiercel",instance="bad",cause="outage"}', values: 0+5x30}
      - {series: 'tiercel_kafka_failures_total{job="tiercel",instance="healed",cause="outage"}', values: 0+5x3 15x27}
    alert_rule_test:
      - {alertname: TiercelKafkaRequestsFailing, eval_time: 14m}
      - alertname: TiercelKafkaRequestsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, instance: bad, cause: outage}
            exp_annotations: {summary: "Kafka clients of bad keep getting errors that they can only retry."}

  - name: 'TiercelKafkaClientsDropped: one stray connection passes'
    interval: 1m
    input_series:
      - {series: 'tiercel_kafka_dropped_connections_total{job="tiercel",instance="bad",reason="stalled"}', values: 0+1x30}
      - {series: 'tiercel_kafka_dropped_connections_total{job="tiercel",instance="bad",reason="bad_request"}', values: 0 1x29}
    alert_rule_test:
      - {alertname: TiercelKafkaClientsDropped, eval_time: 14m}
      - alertname: TiercelKafkaClientsDropped
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, instance: bad, reason: stalled}
            exp_annotations: {summary: "bad keeps closing the connections of Kafka clients: stalled."}

  - name: 'TiercelOffsetCommitsFailing: one failed commit passes'
    interval: 1m
    input_series:
      - {series: 'tiercel_kafka_offset_commit_errors_total{job="tiercel",instance="bad"}', values: 0+1x30}
      - {series: 'tiercel_kafka_offset_commit_errors_total{job="tiercel",instance="once"}', values: 0x5 1x25}
    alert_rule_test:
      - {alertname: TiercelOffsetCommitsFailing, eval_time: 14m}
      - alertname: TiercelOffsetCommitsFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, instance: bad}
            exp_annotations: {summary: "Consumer groups keep failing to commit their offsets on bad."}

  - name: 'TiercelTailOverdue: a short outage does not count'
    interval: 1m
    input_series:
      - {series: 'tiercel_tail_overdue_seconds{job="tiercel",instance="bad",topic="t"}', values: 1+60x20}
      - {series: 'tiercel_tail_overdue_seconds{job="tiercel",instance="good",topic="t"}', values: 0 30 90 0x20}
    alert_rule_test:
      - {alertname: TiercelTailOverdue, eval_time: 4m}
      - alertname: TiercelTailOverdue
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: tiercel, instance: bad, topic: t}
            exp_annotations: {summary: "Records of t are only on the disk of bad, for longer than remote.tail.ms."}

  - name: 'TiercelTailFailing: it must last'
    interval: 1m
    input_series:
      - {series: 'tiercel_tail_failing{job="tiercel",instance="bad"}', values: 1x40}
      - {series: 'tiercel_tail_failing{job="tiercel",instance="good"}', values: 1x10 0x30}
    alert_rule_test:
      - {alertname: TiercelTailFailing, eval_time: 29m}
      - alertname: TiercelTailFailing
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, instance: bad}
            exp_annotations: {summary: "bad cannot write, check or trim its journal. tiercel status says why."}

  - name: "The cluster's snapshot: lag is one alert however many sidecars see it"
    interval: 1m
    input_series:
      - {series: 'tiercel_cluster_lag_seconds{job="tiercel",instance="bad",topic="t"}', values: 3601+60x10}
      - {series: 'tiercel_cluster_lag_seconds{job="tiercel",instance="good",topic="t"}', values: 3601+60x10}
      - {series: 'tiercel_cluster_lag_seconds{job="tiercel",instance="good",topic="u"}', values: 60x10}
      - {series: 'tiercel_cluster_snapshot_age_seconds{job="tiercel",instance="bad"}', values: 1801+60x10}
      - {series: 'tiercel_cluster_snapshot_age_seconds{job="tiercel",instance="good"}', values: 60x10}
      - {series: 'tiercel_cluster_mismatch{job="tiercel",instance="bad"}', values: 1x10}
      - {series: 'tiercel_cluster_mismatch{job="tiercel",instance="good"}', values: 0x10}
    alert_rule_test:
      - alertname: TiercelKafkaTieringBehind
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, topic: t}
            exp_annotations: {summary: "Kafka has tiered nothing of a partition of t for an hour, though closed segments wait."}
      - alertname: TiercelClusterSnapshotStale
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: tiercel, instance: bad}
            exp_annotations: {summary: "bad has not recorded its Kafka cluster in full for 30 minutes."}
      - alertname: TiercelOtherCluster
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, job: tiercel, instance: bad}
            exp_annotations: {summary: "bad points at the prefix of another Kafka cluster."}

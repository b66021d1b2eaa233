# Scrape jobs for Tiercel. Copy the one that fits into your Prometheus configuration.
# Keep "tiercel" in its name, because the alert TiercelDown selects jobs by that.
rule_files: [alerts.yml]

scrape_configs:
  # A sidecar on Prometheus's own machine, as deploy/systemd sets it up. For other
  # machines, set metrics.listen to a private address and list that here.
  - job_name: tiercel
    static_configs:
      - targets: ["127.0.0.1:9405"]

  # The pods of deploy/kubernetes. Prometheus needs the right to list and watch pods.
  - job_name: tiercel-pods
    kubernetes_sd_configs:
      - role: pod
    relabel_configs:
      - source_labels: [__meta_kubernetes_pod_container_port_name]
        regex: tiercel-metrics
        action: keep
      # A pod that has ended would be reported as down until it is removed.
      - source_labels: [__meta_kubernetes_pod_phase]
        regex: Succeeded|Failed
        action: drop
      # The alerts then name the pod, and not its address.
      - source_labels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name]
        separator: /
        target_label: instance

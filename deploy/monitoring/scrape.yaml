# Prometheus's configuration for the chart's pods. The dashboard and the alerts rely on the job's name.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: sparsekv
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
    # Give it a file with one token, preferably one that can only read. Any user name will do.
    basic_auth:
      username: prometheus
      password_file: sparsekv-token
    relabel_configs:
      - source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_name
          - __meta_kubernetes_pod_container_port_name
        regex: sparsekv;metrics
        action: keep
      - source_labels:
          - __meta_kubernetes_namespace
          - __meta_kubernetes_pod_label_app_kubernetes_io_instance
        separator: /
        target_label: release
      # A server's pod keeps its name across restarts, but not its address.
      - source_labels: [__meta_kubernetes_pod_name]
        target_label: instance

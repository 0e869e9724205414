groups:
  - name: gpuferry
    rules:
      - alert: GpuferryDown
        expr: up{job=~".*gpuferry.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "gpuferryd on {{ $labels.instance }} does not answer, so its node can move nothing."
      - alert: GpuferryRestarting
        expr: changes(gpuferry_process_start_time_seconds[30m]) > 2
        labels: {severity: critical}
        annotations:
          summary: "gpuferryd on {{ $labels.instance }} keeps restarting. Exit status 70 means a GPU fault."
      - alert: GpuferryTransfersFailing
        # Cancelling and revoking are how applications abort requests, so they do not count.
        expr: |
          sum by (instance, tenant) (rate(gpuferry_transfer_errors_total{error=~"Unavailable|DeadlineExceeded|DeviceError|Error"}[5m]))
            > 0.01 * sum by (instance, tenant) (rate(gpuferry_transfers_total[5m]))
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the transfers of {{ $labels.tenant }} on {{ $labels.instance }} fail."
      - alert: GpuferryAtALimit
        expr: sum by (instance, tenant) (rate(gpuferry_transfer_errors_total{error="LimitExceeded"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.tenant }} on {{ $labels.instance }} is past a budget, which its errors name."
      - alert: GpuferryFallingBack
        expr: sum by (instance, reason) (rate(gpuferry_fallbacks_total{reason=~"no_rail|peer_memory|verbs"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Transfers on {{ $labels.instance }} take a slow path ({{ $labels.reason }}). Run gpuferry doctor."
      - alert: GpuferryAllOnTcp
        # Small transfers, and those that ask for TCP, are no fallbacks. A node that was never
        # meant to use RDMA is left alone.
        expr: |
          sum by (instance) (rate(gpuferry_fallbacks_total{reason=~"no_rdma|no_rail"}[5m])) > 0
            and on (instance) gpuferry_rdma_expected == 1
            unless on (instance) rate(gpuferry_rdma_sent_bytes_total[5m]) + rate(gpuferry_rdma_received_bytes_total[5m]) > 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "All traffic of {{ $labels.instance }} has fallen from RDMA to TCP. Run gpuferry doctor --peer."
      - alert: GpuferryRailDown
        expr: gpuferry_rdma_rails_down > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A rail of {{ $labels.nic }} on {{ $labels.instance }} is down. The log names its peer."
      - alert: GpuferryLinksFailing
        expr: rate(gpuferry_link_failures_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Links of {{ $labels.instance }} keep failing. Run gpuferry doctor --peer."
      - alert: GpuferryStagingFull
        expr: min_over_time(gpuferry_staging_used_bytes[10m]) >= gpuferry_staging_limit_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.pool }} staging on {{ $labels.instance }} is always full. Raise staging_bytes."
      - alert: GpuferryLoopLagging
        expr: histogram_quantile(0.9, sum by (instance, le) (rate(gpuferry_loop_lag_seconds_bucket[5m]))) > 0.025
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The loop on {{ $labels.instance }} is late, so every transfer is. Is its CPU throttled?"
      - alert: GpuferryLogStalled
        expr: rate(gpuferry_log_lines_dropped_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is dropping log lines. Is its log collector stalled?"

# One node with its dashboard, at http://localhost:3000.
name: gpuferry

services:
  gpuferry:
    build: ../..
    image: gpuferry
    pull_policy: build
    command: [gpuferryd, --metrics, "0.0.0.0:9464"]
    restart: unless-stopped
    # 15 s above drain_timeout.
    stop_grace_period: 25s
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    volumes:
      - sockets:/run/gpuferry
    # Remove this on a machine with no NVIDIA GPU.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/gpuferry/compose/prometheus.yaml
      - --storage.tsdb.path=/prometheus
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/gpuferry/compose/prometheus.yaml:ro
      - ../monitoring/rules.yaml:/etc/gpuferry/monitoring/rules.yaml:ro
      - prometheus:/prometheus

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/gpuferry/dashboards/gpuferry.json
    volumes:
      - ./grafana-datasources.yaml:/etc/grafana/provisioning/datasources/gpuferry.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/gpuferry.yaml:ro
      - ../monitoring/dashboard.json:/etc/gpuferry/dashboards/gpuferry.json:ro

volumes:
  # A new volume takes its owner from the image, which a host path would not.
  sockets:
  prometheus:

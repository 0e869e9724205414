global:
  scrape_interval: 15s
rule_files:
  - ../monitoring/rules.yaml
scrape_configs:
  - job_name: gpuferry
    static_configs:
      - targets: ["gpuferry:9464"]

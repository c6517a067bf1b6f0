global:
  scrape_interval: 30s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: autotune
    static_configs:
      - targets: [daemon:9464]

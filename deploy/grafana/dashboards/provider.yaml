apiVersion: 1
providers:
  - name: autotune
    type: file
    options: {path: /etc/grafana/provisioning/dashboards}

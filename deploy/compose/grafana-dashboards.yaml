apiVersion: 1
providers:
  - name: gpuferry
    type: file
    options:
      path: /etc/gpuferry/dashboards

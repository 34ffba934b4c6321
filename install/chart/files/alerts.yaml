# Prometheus rules. They expect the labels job="berth" and node, which the chart's PodMonitor sets.
groups:
  - name: berth
    rules:
      - alert: BerthAgentDown
        expr: up{job="berth"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "berth's agent on {{ $labels.node }} does not answer."
          description: Pods still start there, but nothing heals them. `berth-agent status --cluster` says why.
      - alert: BerthNodeNotReady
        expr: berth_ready == 0 and on (instance) berth_mode{mode="manage"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "Pod networking on {{ $labels.node }} is not ready."
          description: New pods are held, or start without berth. The Node's BerthReady condition has the reason.
      - alert: BerthHoldExpired
        expr: berth_hold_expired == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Pods on {{ $labels.node }} start although the primary CNI is not ready."
          description: The outage has outlasted holdSeconds. Look at the primary CNI's pod on that node.
      - alert: BerthTargetUnreachable
        expr: max by (node, instance, target) (berth_path_ready) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.node }} has no proven path to {{ $labels.target }}."
          description: "`berth-agent status` on that node names the route or the probe that fails."
      - alert: BerthFinding
        expr: berth_findings{severity!="info"} > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "berth reports {{ $labels.code }} on {{ $labels.node }}."
          description: "`berth-agent status` on that node gives the evidence and the remedy."

# For `promtool test rules`. n1 is healthy, n2 is broken in every way, n3 only observes, and n4's agent is dead.
rule_files: [../../../install/chart/files/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="berth", instance="1", node="n1"}', values: 1x20}
      - {series: 'berth_ready{instance="1", node="n1"}', values: 0 0 1x18}
      - {series: 'berth_mode{instance="1", node="n1", mode="manage"}', values: 1x20}
      - {series: 'berth_hold_expired{instance="1", node="n1"}', values: 0x20}
      - {series: 'berth_path_ready{instance="1", node="n1", target="dns", destination="a"}', values: 1x20}
      - {series: 'berth_path_ready{instance="1", node="n1", target="dns", destination="b"}', values: 0x20}
      - {series: 'berth_findings{instance="1", node="n1", code="note", severity="info"}', values: 1x20}
      - {series: 'berth_ready{instance="2", node="n2"}', values: 0x20}
      - {series: 'berth_mode{instance="2", node="n2", mode="manage"}', values: 1x20}
      - {series: 'berth_hold_expired{instance="2", node="n2"}', values: 1x20}
      - {series: 'berth_path_ready{instance="2", node="n2", target="dns", destination="a"}', values: 0x20}
      - {series: 'berth_findings{instance="2", node="n2", code="repair-undone", severity="warning"}', values: 1x20}
      - {series: 'berth_ready{instance="3", node="n3"}', values: 0x20}
      - {series: 'berth_mode{instance="3", node="n3", mode="manage"}', values: 0x20}
      - {series: 'up{job="berth", instance="4", node="n4"}', values: 0x20}
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 0m
        exp_samples: []
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="BerthNodeNotReady", node="n2"}', value: 1}
          - {labels: '{alertname="BerthHoldExpired", node="n2"}', value: 1}
          - {labels: '{alertname="BerthTargetUnreachable", node="n2"}', value: 1}
          - {labels: '{alertname="BerthFinding", node="n2"}', value: 1}
          - {labels: '{alertname="BerthAgentDown", node="n4"}', value: 1}

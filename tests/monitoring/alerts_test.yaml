# For `promtool test rules`. Each alert has a case that fires beside ones that must not.
rule_files: [../../monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: stalled
    interval: 1m
    input_series:
      - {series: 'gradwire_rounds_total{job="f", training_job="stuck"}', values: 0+60x10 600+0x30}
      - {series: 'gradwire_members{job="f", training_job="stuck"}', values: 4+0x40}
      - {series: 'gradwire_rounds_total{job="f", training_job="died"}', values: 0+60x10 600+0x30}
      - {series: 'gradwire_members{job="f", training_job="died"}', values: 4+0x10 0+0x30}
      - {series: 'gradwire_rounds_total{job="f", training_job="done"}', values: 0+60x10 600+0x30}
      - {series: 'gradwire_job_state{job="f", training_job="done", state="finished"}', values: 0+0x10 1+0x30}
      - {series: 'gradwire_rounds_total{job="f", training_job="stored"}', values: 0+0x40}
      - {series: 'gradwire_members{job="f", training_job="stored"}', values: 0+0x40}
      - {series: 'gradwire_rounds_total{job="f", training_job="well"}', values: 0+60x40}
      - {series: 'gradwire_members{job="f", training_job="well"}', values: 4+0x40}
    promql_expr_test:
      - {eval_time: 20m, expr: 'ALERTS{alertstate="firing"}', exp_samples: []}
      - eval_time: 30m
        expr: count by (alertname, training_job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GradwireJobStalled", training_job="stuck"}', value: 1}
          - {labels: '{alertname="GradwireJobStalled", training_job="died"}', value: 1}

  - name: shard down
    interval: 1m
    input_series:
      - {series: 'gradwire_shard_info{job="broken", shard="0"}', values: 1+0x20}
      - {series: 'gradwire_shards{job="broken", instance="a"}', values: 2+0x20}
      - {series: 'gradwire_shard_info{job="broken", shard="1"}', values: 1+0x5 stale}
      - {series: 'gradwire_shards{job="broken", instance="b"}', values: 2+0x5 stale}
      - {series: 'gradwire_shard_info{job="alone", shard="0"}', values: 1+0x5 stale}
      - {series: 'gradwire_shards{job="alone", instance="a"}', values: 1+0x5 stale}
      - {series: 'gradwire_shard_info{job="shrunk", shard="0"}', values: 1+0x20}
      - {series: 'gradwire_shards{job="shrunk", instance="a"}', values: 2+0x5 1+0x15}
      - {series: 'gradwire_shard_info{job="shrunk", shard="1"}', values: 1+0x5 stale}
      - {series: 'gradwire_shard_info{job="moved", shard="0", instance="a"}', values: 1+0x5 stale}
      - {series: 'gradwire_shard_info{job="moved", shard="0", instance="b"}', values: _x7 1+0x13}
    alert_rule_test:
      - {eval_time: 5m, alertname: GradwireShardDown, exp_alerts: []}
      - eval_time: 15m
        alertname: GradwireShardDown
        exp_alerts:
          - exp_labels: {job: broken, shard: "1", severity: critical}
            exp_annotations:
              summary: Shard 1 of broken is down.
              description: &advice All of its jobs wait for it, and their workers give up after their timeout. Read its log.
          - exp_labels: {job: alone, shard: "0", severity: critical}
            exp_annotations: {summary: Shard 0 of alone is down., description: *advice}

  - name: checkpoint stale
    interval: 1m
    input_series:
      - {series: 'gradwire_checkpoint_interval_seconds{job="f", instance="a"}', values: 300+0x40}
      - {series: 'gradwire_checkpoint_age_seconds{job="f", instance="a", training_job="stale"}', values: 0+60x40}
      - {series: 'gradwire_rounds_total{job="f", instance="a", training_job="stale"}', values: 0+60x40}
      - {series: 'gradwire_checkpoint_age_seconds{job="f", instance="a", training_job="stored"}', values: 0+60x40}
      - {series: 'gradwire_rounds_total{job="f", instance="a", training_job="stored"}', values: 0+0x40}
      - {series: 'gradwire_checkpoint_age_seconds{job="f", instance="a", training_job="well"}', values: 299+0x40}
      - {series: 'gradwire_rounds_total{job="f", instance="a", training_job="well"}', values: 0+60x40}
    promql_expr_test:
      - eval_time: 35m
        expr: count by (alertname, training_job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GradwireCheckpointStale", training_job="stale"}', value: 1}

  - name: residual growing
    interval: 1m
    input_series:
      - {series: 'gradwire_residual_norm{job="f", training_job="on a shard"}', values: 1+0x40 1+1x40}
      - {series: 'gradwire_members{job="f", training_job="on a shard"}', values: 4+0x80}
      - {series: 'gradwire_residual_norm{job="f", training_job="on a worker"}', values: 1+0x80}
      - {series: 'gradwire_worker_residual_norm{job="f", training_job="on a worker", rank="2"}', values: 1+0x40 1+1x40}
      - {series: 'gradwire_members{job="f", training_job="on a worker"}', values: 4+0x80}
      - {series: 'gradwire_residual_norm{job="f", training_job="started late"}', values: 0+0x55 3+0x25}
      - {series: 'gradwire_members{job="f", training_job="started late"}', values: 4+0x80}
      - {series: 'gradwire_residual_norm{job="f", training_job="well"}', values: 1+0.01x80}
      - {series: 'gradwire_members{job="f", training_job="well"}', values: 4+0x80}
    promql_expr_test:
      - eval_time: 75m
        expr: count by (alertname, training_job) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GradwireResidualGrowing", training_job="on a shard"}', value: 1}
          - {labels: '{alertname="GradwireResidualGrowing", training_job="on a worker"}', value: 1}

  - name: straggler
    interval: 1m
    input_series:
      - {series: 'gradwire_worker_lag_seconds_total{job="f", training_job="uneven", rank="0"}', values: 0+1x30}
      - {series: 'gradwire_worker_lag_seconds_total{job="f", training_job="uneven", rank="1"}', values: 0+25x30}
      - {series: 'gradwire_worker_lag_seconds_total{job="f", training_job="noisy", rank="0"}', values: 0+18x30}
      - {series: 'gradwire_worker_lag_seconds_total{job="f", training_job="noisy", rank="1"}', values: 0+22x30}
    promql_expr_test:
      - eval_time: 25m
        expr: count by (alertname, training_job, rank) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GradwireStraggler", training_job="uneven", rank="1"}', value: 1}

  - name: out of line
    interval: 1m
    input_series:
      - {series: 'gradwire_worker_set_aside{job="f", training_job="j", rank="0"}', values: 0+0x30}
      - {series: 'gradwire_worker_pushes_left_out_total{job="f", training_job="j", rank="0"}', values: 0+0x30}
      - {series: 'gradwire_worker_set_aside{job="f", training_job="j", rank="1"}', values: 0+0x30}
      - {series: 'gradwire_worker_pushes_left_out_total{job="f", training_job="j", rank="1"}', values: 0+0x5 1+0x25}
    promql_expr_test:
      - eval_time: 7m
        expr: count by (alertname, rank) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GradwireWorkerOutOfLine", rank="1"}', value: 1}
      - {eval_time: 25m, expr: 'ALERTS{alertstate="firing"}', exp_samples: []}

  - name: shortages
    interval: 1m
    input_series:
      - {series: 'gradwire_out_of_room{job="f", instance="full"}', values: 0+0x5 1+0x10}
      - {series: 'gradwire_out_of_room{job="f", instance="freed"}', values: 0+0x5 1 0+0x10}
      - {series: 'gradwire_connections_turned_away_total{job="f", instance="crowded"}', values: 0+0x5 1+9x10}
      - {series: 'gradwire_connections_turned_away_total{job="f", instance="roomy"}', values: 7+0x15}
    promql_expr_test:
      - {eval_time: 6m, expr: 'ALERTS{alertstate="firing"}', exp_samples: []}
      - eval_time: 7m
        expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        exp_samples:
          - {labels: '{alertname="GradwireShardOutOfRoom", instance="full"}', value: 1}
          - {labels: '{alertname="GradwireConnectionsTurnedAway", instance="crowded"}', value: 1}

# Prometheus rules for gradwire. A fleet is the shards that share the labels `namespace` and `job`,
# so give each fleet a scrape job of its own.
groups:
  - name: gradwire
    rules:
      # A job whose workers have all died has no members, so recent rounds count as a sign too.
      - alert: GradwireJobStalled
        expr: |
          max by (namespace, job, training_job) (increase(gradwire_rounds_total[10m])) == 0
          and on (namespace, job, training_job)
            (gradwire_members > 0 or increase(gradwire_rounds_total[6h]) > 0)
          unless on (namespace, job, training_job) gradwire_job_state{state=~"finished|paused"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Job {{ $labels.training_job }} has not finished, and has closed no round for 15 minutes.
          description: "`gradwire status --job` shows its state and the ranks that it waits for."

      # Not by `up`, which vanishes with a pod. A fleet that is whole at a new size is not down.
      - alert: GradwireShardDown
        expr: |
          group by (namespace, job, shard) (max_over_time(gradwire_shard_info[1d]))
          unless on (namespace, job, shard) gradwire_shard_info
          unless on (namespace, job)
            count by (namespace, job) (gradwire_shards) >= max by (namespace, job) (gradwire_shards)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Shard {{ $labels.shard }} of {{ $labels.job }} is down.
          description: All of its jobs wait for it, and their workers give up after their timeout. Read its log.

      - alert: GradwireShardOutOfRoom
        expr: gradwire_out_of_room == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: Shard {{ $labels.instance }} cannot write, and holds all of its jobs.
          description: Free or add disk space, or remove a job with `gradwire delete`. Workers wait up to their round_timeout.

      - alert: GradwireConnectionsTurnedAway
        expr: increase(gradwire_connections_turned_away_total[5m]) > 0
        for: 1m
        labels:
          severity: warning
        annotations:
          summary: Shard {{ $labels.instance }} has no room for more connections.
          description: Raise its hard limit on open files, or see what else connects to it.

      # A job that does not change needs no checkpoint.
      - alert: GradwireCheckpointStale
        expr: |
          gradwire_checkpoint_age_seconds
            > on (namespace, job, instance) group_left 2 * gradwire_checkpoint_interval_seconds + 300
          and increase(gradwire_rounds_total[10m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Job {{ $labels.training_job }} trains on {{ $labels.instance }} with no recent checkpoint.
          description: Recovery gets slower, or with --durability checkpoints loses more. Check the shard's disk.

      - alert: GradwireResidualGrowing
        expr: |
          max by (namespace, job, training_job) (
            avg_over_time(gradwire_residual_norm[10m])
              / (avg_over_time(gradwire_residual_norm[10m] offset 30m) > 0)
            or
            avg_over_time(gradwire_worker_residual_norm[10m])
              / (avg_over_time(gradwire_worker_residual_norm[10m] offset 30m) > 0)
          ) > 2
          and on (namespace, job, training_job) gradwire_members > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A residual of job {{ $labels.training_job }} has more than doubled in half an hour.
          description: Unless the learning rate is rising, compression is falling behind. Raise the densities.

      - alert: GradwireWorkerOutOfLine
        expr: |
          max by (namespace, job, training_job, rank) (
            gradwire_worker_set_aside + increase(gradwire_worker_pushes_left_out_total[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: Pushes of rank {{ $labels.rank }} are left out of job {{ $labels.training_job }}.
          description: The shard's log says why. Check its hardware, data and learning rate, or drop it with `gradwire remove`.

      # Someone is always last, so a worker is measured against the quicker ones.
      - alert: GradwireStraggler
        expr: |
          max by (namespace, job, training_job, rank) (rate(gradwire_worker_lag_seconds_total[10m]))
            - on (namespace, job, training_job) group_left
          quantile by (namespace, job, training_job) (0.25, rate(gradwire_worker_lag_seconds_total[10m]))
            > 0.2
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Rank {{ $labels.rank }} holds up job {{ $labels.training_job }}.
          description: Check its machine, link and share of the data, or let rounds close at a quorum.

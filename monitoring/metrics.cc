#include "gradwire/monitoring/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>
#include <unistd.h>

#include <fstream>

#include "gradwire/schema/status_report.h"

namespace gradwire {
namespace {

// Filled afresh for each scrape, so that a deleted job leaves no series behind.
class Scrape {
 public:
  template <typename Value>
  void Count(const std::string& name, const std::string& help, const prometheus::Labels& labels,
             Value value) {
    Family(prometheus::BuildCounter(), name, help)
        .Add(labels)
        .Increment(static_cast<double>(value));
  }

  template <typename Value>
  void Gauge(const std::string& name, const std::string& help, const prometheus::Labels& labels,
             Value value) {
    Family(prometheus::BuildGauge(), name, help).Add(labels).Set(static_cast<double>(value));
  }

  void Waits(const prometheus::Labels& labels, const wire::JobStatusT& job) {
    const prometheus::Histogram::BucketBoundaries bounds(kWaitingBounds.begin(),
                                                         kWaitingBounds.end());
    Family(prometheus::BuildHistogram(), "round_wait_seconds",
           "Time from a round's first push until it can close.")
        .Add(labels, bounds)
        .ObserveMultiple({job.waiting_histogram.begin(), job.waiting_histogram.end()},
                         job.waiting_seconds);
  }

  [[nodiscard]] std::string Text() const {
    return prometheus::TextSerializer().Serialize(registry_.Collect());
  }

 private:
  template <typename Metric>
  prometheus::Family<Metric>& Family(prometheus::detail::Builder<Metric> builder,
                                     const std::string& name, const std::string& help) {
    return builder.Name("gradwire_" + name).Help(help).Register(registry_);
  }

  prometheus::Registry registry_;
};

prometheus::Labels With(prometheus::Labels labels, const std::string& name, std::string value) {
  labels[name] = std::move(value);
  return labels;
}

void AddDirection(Scrape& scrape, const prometheus::Labels& labels, std::uint64_t bytes,
                  std::uint64_t dense_bytes, double density) {
  scrape.Count("bytes_total", "Bytes of TCP payload, headers and encryption included.", labels,
               bytes);
  scrape.Count("dense_bytes_total", "Bytes that the same traffic would take as plain float32.",
               labels, dense_bytes);
  scrape.Gauge("compression_ratio", "Dense over real bytes since the shard started.", labels,
               CompressionRatio(dense_bytes, bytes));
  scrape.Gauge("density_ratio", "The fraction of elements sent in the last round.", labels,
               density);
}

void AddRounds(Scrape& scrape, const prometheus::Labels& labels, const wire::JobStatusT& job) {
  scrape.Gauge("round", "The lowest round that is still open.", labels, job.round);
  scrape.Count("rounds_total", "Rounds closed.", labels, job.rounds_closed);
  scrape.Waits(labels, job);
  for (const auto& [phase, seconds] : {std::pair{"waiting", job.waiting_seconds},
                                       {"compute", job.compute_seconds},
                                       {"journal", job.journal_seconds}}) {
    scrape.Count("round_seconds_total", "Time that rounds took, by phase.",
                 With(labels, "phase", phase), seconds);
  }
  scrape.Count("late_pushes_total", "Pushes for a round that had closed.", labels, job.late_pushes);
  scrape.Count("pushes_left_out_total", "Pushes that were out of line.", labels,
               job.pushes_left_out);
  scrape.Gauge("clients", "The clients that federated rounds draw from.", labels, job.clients);
  scrape.Gauge("contributors", "Clients whose pushes made the last federated round.", labels,
               job.contributors);
  scrape.Count("rounds_skipped_total", "Federated rounds that ended with too few clients.", labels,
               job.rounds_skipped);
}

void AddWorker(Scrape& scrape, const prometheus::Labels& labels,
               const wire::WorkerStatusT& worker) {
  scrape.Count("worker_lag_seconds_total", "Time that rounds were open without this worker's push.",
               labels, worker.lag_seconds);
  scrape.Gauge("worker_lag_rounds", "How far this worker's last push is behind the latest.", labels,
               worker.lag_rounds);
  scrape.Gauge("worker_silent_seconds", "Time since the shard last heard from this worker.", labels,
               worker.silent_seconds);
  scrape.Count("worker_pushes_left_out_total", "This worker's pushes that were out of line.",
               labels, worker.pushes_left_out);
  scrape.Gauge("worker_set_aside", "1 while none of this worker's pushes counts.", labels,
               worker.aside);
  if (!worker.report) return;
  const wire::ReportT& report = *worker.report;
  scrape.Count("worker_steps_total", "Steps that this worker has taken.", labels, report.steps);
  scrape.Count("worker_encode_seconds_total", "Time that this worker spent compressing.", labels,
               report.encode_seconds);
  scrape.Count("worker_wait_seconds_total", "Time that this worker spent waiting for exchanges.",
               labels, report.wait_seconds);
  scrape.Count("worker_resends_total", "Requests that this worker had to send again.", labels,
               report.resends);
  scrape.Gauge("worker_residual_norm", "The L2 norm of what this worker has yet to push.", labels,
               report.residual_norm);
}

void AddMembers(Scrape& scrape, const prometheus::Labels& labels, const wire::JobStatusT& job) {
  scrape.Gauge("members", "Workers that rounds wait for.", labels, job.members.size());
  scrape.Count("evictions_total", "Members dropped because their lease ran out.", labels,
               job.evictions);
  for (const auto& worker : job.workers) {
    if (worker->member)
      AddWorker(scrape, With(labels, "rank", std::to_string(worker->rank)), *worker);
  }
  for (const auto& scalar : job.scalars) {
    scrape.Gauge("trainer_scalar", "The mean of a value that the trainers report, such as loss.",
                 With(labels, "name", scalar->name), scalar->value);
  }
}

void AddCheckpoints(Scrape& scrape, const prometheus::Labels& labels, const wire::JobStatusT& job) {
  scrape.Count("checkpoints_total", "Checkpoints completed.", labels, job.checkpoints);
  scrape.Gauge("checkpoint_age_seconds", "Time since the last checkpoint, or the shard's start.",
               labels, job.checkpoint_age);
  scrape.Gauge("checkpoint_duration_seconds", "How long the last checkpoint took.", labels,
               job.checkpoint_duration);
}

void AddJob(Scrape& scrape, const wire::JobStatusT& job, bool stored) {
  // Prometheus keeps the label "job" for itself.
  const prometheus::Labels labels = {{"training_job", job.name}};
  for (const char* const state : kJobStates) {
    scrape.Gauge("job_state", "1 for the state that the job is in.", With(labels, "state", state),
                 job.state == state);
  }
  AddDirection(scrape, With(labels, "direction", "push"), job.bytes_pushed, job.dense_bytes_pushed,
               job.push_density);
  AddDirection(scrape, With(labels, "direction", "pull"), job.bytes_pulled, job.dense_bytes_pulled,
               job.pull_density);
  scrape.Gauge("residual_norm", "The L2 norm of what this shard has yet to publish.", labels,
               job.residual_norm);
  AddRounds(scrape, labels, job);
  AddMembers(scrape, labels, job);
  if (stored) AddCheckpoints(scrape, labels, job);
  scrape.Count("reseeds_total", "Times that the job went on after the shard lost its state.",
               labels, job.reseeds);
  scrape.Gauge("weights", "Weights on this shard.", labels, job.elements);
  scrape.Gauge("memory_reserved_bytes", "What the job counts against --max-memory.", labels,
               job.reserved_bytes);
  scrape.Gauge("memory_held_bytes", "The pushes of the job's open rounds.", labels, job.held_bytes);
}

std::uint64_t ResidentBytes() {
  std::uint64_t mapped_pages = 0;
  std::uint64_t resident_pages = 0;
  std::ifstream("/proc/self/statm") >> mapped_pages >> resident_pages;
  return resident_pages * sysconf(_SC_PAGESIZE);
}

void AddShard(Scrape& scrape, const wire::ShardStatusT& status) {
  scrape.Gauge("shard_info", "The shard's place, release and durability.",
               {{"shard", std::to_string(status.place->shard())},
                {"version", status.version},
                {"durability", status.durability}},
               1);
  scrape.Gauge("shards", "How many shards the fleet should have.", {}, status.place->shards());
  scrape.Count("refused_messages_total", "Messages that were malformed or not allowed.", {},
               status.refused_messages);
  scrape.Gauge("checkpoint_interval_seconds", "The value of --checkpoint-interval.", {},
               status.checkpoint_interval);
  for (const auto& [reason, count] :
       {std::pair{"cut_short", status.checkpoints_cut_short}, {"not_pinned", status.pins_failed}}) {
    scrape.Count("checkpoint_failures_total", "Checkpoints that were not completed.",
                 {{"reason", reason}}, count);
  }
  scrape.Gauge("memory_limit_bytes", "The value of --max-memory.", {}, status.max_memory_bytes);
  scrape.Gauge("memory_resident_bytes", "The process's resident memory.", {}, ResidentBytes());
  scrape.Gauge("out_of_room", "1 while the shard holds its jobs because it cannot write.", {},
               !status.shortage.empty());
  scrape.Gauge("connections", "Open connections of workers and tools.", {}, status.connections);
  scrape.Gauge("connections_limit", "How many the limit on open files leaves room for.", {},
               status.connection_limit);
  scrape.Count("connections_turned_away_total", "Connections that there was no room for.", {},
               status.connections_turned_away);
}

}  // namespace

std::string RenderMetrics(const wire::ShardStatusT& status) {
  Scrape scrape;
  AddShard(scrape, status);
  for (const auto& job : status.jobs) AddJob(scrape, *job, status.durability != "memory");
  return scrape.Text();
}

}  // namespace gradwire

#include "gradwire/monitoring/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/gauge.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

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

  void RoundTimes(const prometheus::Labels& labels, const wire::JobStatusT& job) {
    const prometheus::Histogram::BucketBoundaries bounds(kRoundSecondsBounds.begin(),
                                                         kRoundSecondsBounds.end());
    Family(prometheus::BuildHistogram(), "round_duration_seconds",
           "Time from a round's first push until it closes.")
        .Add(labels, bounds)
        .ObserveMultiple({job.round_histogram.begin(), job.round_histogram.end()},
                         job.round_seconds);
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

void AddTraffic(Scrape& scrape, prometheus::Labels labels, const std::string& direction,
                std::uint64_t bytes, std::uint64_t dense_bytes) {
  labels["direction"] = direction;
  scrape.Count("bytes_total", "Bytes of TCP payload, headers and encryption included.", labels,
               bytes);
  scrape.Count("dense_bytes_total", "Bytes that the same traffic would take as plain float32.",
               labels, dense_bytes);
}

void AddJob(Scrape& scrape, const wire::JobStatusT& job) {
  // Prometheus keeps the label "job" for itself.
  const prometheus::Labels labels = {{"training_job", job.name}};
  AddTraffic(scrape, labels, "push", job.bytes_pushed, job.dense_bytes_pushed);
  AddTraffic(scrape, labels, "pull", job.bytes_pulled, job.dense_bytes_pulled);
  scrape.Gauge("compression_ratio", "Dense over real bytes, both ways, since the shard started.",
               labels, CompressionRatio(job));
  scrape.Gauge("round", "The lowest round that is still open.", labels, job.round);
  scrape.Count("rounds_total", "Rounds closed.", labels, job.rounds_closed);
  scrape.RoundTimes(labels, job);
  scrape.Gauge("members", "Workers that rounds wait for.", labels, job.members.size());
  scrape.Gauge("weights", "Weights on this shard.", labels, job.elements);
  scrape.Count("evictions_total", "Members dropped because their lease ran out.", labels,
               job.evictions);
  scrape.Count("reseeds_total", "Times that the job went on after the shard lost its state.",
               labels, job.reseeds);
  scrape.Count("checkpoints_total", "Checkpoints completed.", labels, job.checkpoints);
}

}  // namespace

std::string RenderMetrics(const wire::ShardStatusT& status) {
  Scrape scrape;
  scrape.Gauge("shard_info", "The shard's place, release and durability.",
               {{"shard", std::to_string(status.place->shard())},
                {"shards", std::to_string(status.place->shards())},
                {"version", status.version},
                {"durability", status.durability}},
               1);
  scrape.Count("refused_messages_total", "Messages that were malformed or not allowed.", {},
               status.refused_messages);
  for (const auto& job : status.jobs) AddJob(scrape, *job);
  return scrape.Text();
}

}  // namespace gradwire

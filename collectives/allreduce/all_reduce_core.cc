#include "gradwire/collectives/allreduce/all_reduce_core.h"

#include <algorithm>
#include <cfloat>

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/knobs.h"
#include "gradwire/compression/simd/kernels.h"

namespace gradwire::collectives {
namespace {

Result<SendRule> RuleFrom(const AllReduceOptions& options) {
  SendRule rule;
  rule.density = options.density.value_or(rule.density);
  rule.size_factor = options.size_factor;
  GRADWIRE_TRY(kDensityKnob.Check(rule.density));
  GRADWIRE_TRY((Knob{"size_factor", 1, Knob::kAboveLeast, 0, 1e9}.Check(rule.size_factor)));
  if (!options.threshold) return rule;
  if (options.density) {
    return Error(StatusCode::kInvalidArgument,
                 "density and threshold both choose what is sent. Give only one");
  }
  GRADWIRE_TRY((Knob{"threshold", 0, Knob::kReal, 0, FLT_MAX}.Check(*options.threshold)));
  rule.threshold = static_cast<float>(*options.threshold);
  return rule;
}

}  // namespace

Result<std::unique_ptr<AllReduceCore>> AllReduceCore::Create(Place place, std::int64_t size,
                                                             const AllReduceOptions& options) {
  const std::vector<std::string_view> names = {"all-to-one", "ring", "big-ring"};
  GRADWIRE_LET(index, Choose("algorithm", options.algorithm, names));
  GRADWIRE_LET(coding, Choose("coding", options.coding,
                              {kSparseCodingNames.begin(), kSparseCodingNames.end()}));
  GRADWIRE_LET(rule, RuleFrom(options));
  GRADWIRE_LET(tag, TagOf(options.tag));
  GRADWIRE_TRY(CheckSize(size));
  GRADWIRE_TRY((Knob{"chief_rank", 0, Knob::kWhole, 0, place.world_size - 1.}.Check(
      static_cast<double>(options.chief_rank))));

  const auto shape = static_cast<Shape>(index);
  TopologySpec graph{.name = "ring"};
  if (shape == Shape::kAllToOne) {
    graph = {.edges = std::vector<Edge>()};
    for (Rank rank = 0; rank < place.world_size; ++rank) {
      graph.edges->emplace_back(options.chief_rank, rank);
    }
  }
  GRADWIRE_LET(topologies, Topology::From(graph, place.world_size));
  // A peer is at most one call ahead. A call sends each value twice, or in BigRing once for each
  // rank, in at most 8 bytes.
  const std::size_t copies = shape == Shape::kBigRing ? place.world_size : 2;
  ChannelSpec spec{
      tag,
      Cat("operation=allreduce\nalgorithm=", names[index], "\nsize=", size, "\n",
          rule.threshold ? "threshold=" : "density=",
          Exact(options.threshold.value_or(rule.density)),
          "\nsize_factor=", Exact(rule.size_factor), "\ncoding=", kSparseCodingNames[coding],
          "\nchief_rank=", options.chief_rank),
      topologies[0].neighbours(place.rank), 2 * (copies * 8 * size + 1024 * place.world_size)};
  std::unique_ptr<AllReduceCore> core(new AllReduceCore(
      std::move(spec), Branch::Of(topologies[0], options.chief_rank, place.rank), size));
  core->place_ = place;
  core->shape_ = shape;
  core->rule_ = rule;
  core->coding_ = static_cast<SparseCoding>(coding);
  return core;
}

std::optional<double> AllReduceCore::density() const {
  return rule_.threshold ? std::nullopt : std::optional(rule_.density);
}

Status AllReduceCore::SetDensity(double density) {
  GRADWIRE_TRY(kDensityKnob.Check(density));
  rule_.density = density;
  rule_.threshold.reset();
  return {};
}

void AllReduceCore::Reset() {
  if (std::exchange(holds_back_, false)) Zero(residual_.span());
}

Status AllReduceCore::SetResidual(std::span<const float> values) {
  GRADWIRE_TRY(CheckInput("the residual", values, residual().size()));
  CopyFloats(values, residual_.span());
  holds_back_ = true;
  return {};
}

Status AllReduceCore::Apply(Plan& plan, std::span<const float> values, std::span<float> total) {
  GRADWIRE_TRY(CheckInput("the input", values, residual().size()));
  GRADWIRE_TRY(CheckLength("the output", total.size(), residual().size()));
  const std::less<const float*> less;
  if (values.data() != total.data() && less(values.data(), total.data() + total.size()) &&
      less(total.data(), values.data() + values.size())) {
    return Error(StatusCode::kInvalidArgument, "the output overlaps the input. Make it the input ",
                 "itself, or other memory");
  }
  const bool exact = place_.world_size == 1 || (density() == 1.0 && rule_.size_factor >= 1);
  mailbox().Begin(exact ? Call::kDenseSum : Call::kSparseSum, mailbox().tally.steps++);
  if (!exact) {
    holds_back_ = true;
    if (shape_ == Shape::kAllToOne) PlanAllToOne(plan, values, total);
    if (shape_ == Shape::kRing) PlanRing(plan, values, total);
    if (shape_ == Shape::kBigRing) PlanBigRing(plan, values, total);
  } else if (holds_back_) {
    plan.Do([this, values] { simd::AddScaled(values, 1, residual_.span().data()); });
    PlanDense(plan, residual(), total);
    plan.Do([this] { Reset(); });
  } else {
    PlanDense(plan, values, total);
  }
  return {};
}

Status AllReduceCore::Flush(Plan& plan, std::span<float> total) {
  GRADWIRE_TRY(CheckLength("the output", total.size(), residual().size()));
  mailbox().Begin(Call::kFlush, mailbox().tally.steps);
  PlanDense(plan, residual(), total);
  plan.Do([this] { Reset(); });
  return {};
}

void AllReduceCore::PlanDense(Plan& plan, std::span<const float> values, std::span<float> total) {
  if (place_.world_size == 1) return plan.Do([=] { CopyFloats(values, total); });
  if (shape_ == Shape::kAllToOne) return PlanTreeSum(plan, mailbox(), branch(), values, total);
  (shape_ == Shape::kRing ? PlanRingSum : PlanBigRingSum)(plan, mailbox(), place_, values, total);
}

SendRule AllReduceCore::RingRule() const {
  SendRule rule = rule_;
  rule.least_samples /= place_.world_size;
  rule.passing_samples = 4;
  return rule;
}

Result<Sparse> AllReduceCore::Emit(const SendRule& rule, std::span<const float> values,
                                   std::span<float> residual, const std::vector<Rank>& to) {
  GRADWIRE_LET(passed, LossySend(rule, values, residual));
  const Frame message(passed.Encode(coding_));
  for (const Rank peer : to) mailbox().Send(peer, message, values.size());
  return std::move(passed);
}

void AllReduceCore::PlanSparse(Plan& plan, Rank from, std::size_t size, bool forward,
                               std::function<void(Sparse)> use) {
  PlanReceive(plan, mailbox(), from, 1, [=, this](std::size_t /*number*/, const Frame& body) {
    Result<Sparse> sparse = Sparse::Decode(coding_, body.view(), size);
    GRADWIRE_TRY(sparse.status().Within(Cat("from rank ", from)));
    if (forward) mailbox().Send(After(place_), body, size);
    use(std::move(*sparse));
    return Status();
  });
}

void AllReduceCore::PlanAllToOne(Plan& plan, std::span<const float> values,
                                 std::span<float> total) {
  const bool chief = branch().parent == place_.rank;
  for (const Rank peer : chief ? spec().peers : std::vector<Rank>()) {
    PlanSparse(plan, peer, total.size(), /*forward=*/false,
               [this](const Sparse& sparse) { sparse.AddTo(residual_.span()); });
  }
  plan.Try([=, this] {
    GRADWIRE_LET(sent, Emit(rule_, values, residual_.span(), spec().peers));
    Zero(total);
    if (chief) sent.AddTo(total);
    return Status();
  });
  if (chief) return;
  PlanSparse(plan, branch().parent, total.size(), /*forward=*/false,
             [total](const Sparse& sparse) { sparse.AddTo(total); });
}

void AllReduceCore::PlanRing(Plan& plan, std::span<const float> values, std::span<float> total) {
  const std::size_t n = place_.world_size;
  for (std::size_t hop = 0; hop <= 2 * (n - 1); ++hop) {
    const Rank chunk = Before(place_, hop);
    const std::span<float> residual = ChunkOf(residual_.span(), chunk, n);
    const std::span<float> out = ChunkOf(total, chunk, n);
    if (hop > 0) {
      PlanSparse(plan, Before(place_, 1), out.size(), hop >= n && hop < 2 * (n - 1),
                 [into = hop < n ? residual : out](const Sparse& sparse) { sparse.AddTo(into); });
    }
    if (hop >= n) continue;
    plan.Try([=, this] {
      const bool owner = hop == n - 1;
      GRADWIRE_LET(sent, Emit(owner ? rule_ : RingRule(), ChunkOf(values, chunk, n), residual,
                              {After(place_)}));
      Zero(out);  // While the message is on its way.
      if (owner) sent.AddTo(out);
      return Status();
    });
  }
}

void AllReduceCore::PlanBigRing(Plan& plan, std::span<const float> values, std::span<float> total) {
  const std::size_t n = place_.world_size;
  const auto by_rank = std::make_shared<std::vector<Sparse>>(n);
  plan.Try([=, this] {
    GRADWIRE_LET(sent, Emit(RingRule(), values, residual_.span(), {After(place_)}));
    (*by_rank)[place_.rank] = std::move(sent);
    Zero(total);
    return Status();
  });
  for (std::size_t hop = 1; hop < n; ++hop) {
    PlanSparse(plan, Before(place_, 1), total.size(), hop < n - 1,
               [=, this](Sparse sparse) { (*by_rank)[Before(place_, hop)] = std::move(sparse); });
  }
  plan.Do([=] {
    for (const Sparse& sparse : *by_rank) sparse.AddTo(total);
  });
}

}  // namespace gradwire::collectives

#include "gradwire/ps_worker/session/deposit_client.h"

#include <algorithm>

#include "gradwire/base/random.h"
#include "gradwire/ps_worker/session/transfer.h"

namespace gradwire {
namespace {

// A deposit is laid out as a model is. Its tensors are this one, and the weights under a prefix.
constexpr std::string_view kExtrasTensor = "extras";
constexpr std::string_view kWeightsPrefix = "w.";

struct Parcel {
  Model model;
  Slices tensors;
};

Result<Parcel> Wrap(const std::vector<Parameter>& weights, std::span<float> extras) {
  std::vector<TensorSpec> specs = {{std::string(kExtrasTensor), {std::ssize(extras)}}};
  for (const Parameter& each : weights)
    specs.push_back({Cat(kWeightsPrefix, each.name), each.shape});
  GRADWIRE_LET(model, Model::Create(specs));
  Slices tensors(specs.size());
  for (std::size_t i = 0; i < specs.size(); ++i) {
    tensors[model.Find(specs[i].name)] = i == 0 ? extras : weights[i - 1].values;
  }
  return Parcel{std::move(model), std::move(tensors)};
}

}  // namespace

Result<DepositClient> DepositClient::Connect(const ClientOptions& options) {
  GRADWIRE_LET(client, BlockingClient::Connect(options, /*deposit=*/true));
  return DepositClient(std::move(client));
}

Result<std::optional<DepositClient::Listing>> DepositClient::Look() {
  Listing listing;
  for (std::size_t shard = 0; shard < seen_.size(); ++shard) {
    GRADWIRE_LET(response, client_->Run(Describe(client_->rpc(), shard)));
    const auto* const description = response.As<wire::DescriptionT>();
    seen_[shard] = description == nullptr ? 0 : description->job->generation;
    if (description == nullptr) continue;
    listing.epochs.push_back(description->epoch);
    listing.plain = listing.plain || description->job->plain;
    if (shard > 0) continue;
    GRADWIRE_LET(model, Model::FromWire(*description->job->model));
    listing.generation = description->job->run;
    listing.round = description->round;
    listing.extras_floats = model.tensors()[0].elements();
  }
  const bool whole =
      seen_[0] != 0 && std::count(seen_.begin(), seen_.end(), seen_[0]) == std::ssize(seen_);
  return whole ? std::optional(std::move(listing)) : std::nullopt;
}

Result<bool> DepositClient::Put(std::uint64_t generation, std::uint64_t round,
                                const std::vector<Parameter>& weights, const Extras& extras) {
  std::vector<float> packed = PackExtras(extras);
  GRADWIRE_LET(parcel, Wrap(weights, packed));
  ThreadPool pool(1);
  GRADWIRE_LET(transfers, TransfersOf(client_->rpc(), client_->driver().NewSeed(), parcel.model,
                                      parcel.tensors, {}, pool));
  wire::UploadT upload;
  upload.purpose = wire::Purpose::Replace;
  upload.founders = Box(wire::Founders());
  upload.round = round;
  upload.job = Box(wire::JobSpecT());
  upload.job->deposit = true;
  upload.job->run = generation;
  upload.job->generation = Random(client_->driver().NewSeed()).NextId();
  upload.job->model = Box(parcel.model.ToWire());
  Result<bool> done = client_->Run(UploadAll(transfers, upload, seen_));
  for (const Transfer& transfer : transfers) dense_bytes_sent_ += transfer.dense_bytes_sent();
  return done;
}

Result<std::optional<Extras>> DepositClient::Fetch(const Listing& listing,
                                                   const std::vector<Parameter>& weights,
                                                   const Extras& guess) {
  const FloatBuffer packed(listing.extras_floats);
  const std::vector<float> guessed = PackExtras(guess);
  if (guessed.size() == listing.extras_floats) CopyFloats(guessed, packed.span());
  GRADWIRE_LET(parcel, Wrap(weights, packed.span()));
  ThreadPool pool(1);
  GRADWIRE_LET(transfers, TransfersOf(client_->rpc(), client_->driver().NewSeed(), parcel.model,
                                      parcel.tensors, {}, pool));
  const auto open = [&](Transfer& t) {
    return t.Open(listing.epochs[t.shard()], /*observer=*/true);
  };
  GRADWIRE_LET(opened, client_->Run(ForAll(transfers, open)));
  if (!opened) return std::optional<Extras>();
  GRADWIRE_LET(fetched, client_->Run(ForAll(transfers, [](Transfer& t) { return t.Fetch(); })));
  for (const Transfer& transfer : transfers)
    dense_bytes_received_ += transfer.dense_bytes_received();
  if (!fetched) return std::optional<Extras>();
  GRADWIRE_LET(extras, UnpackExtras(packed.span()));
  if (listing.plain && IsArchive(extras.optimizer_state)) {
    return Error(StatusCode::kDenied, "the optimizer's state that another worker has left is a ",
                 "pickle or a LibTorch archive, which could run code here. Upgrade all workers");
  }
  return std::optional(std::move(extras));
}

Result<std::optional<wire::OfferT>> DepositClient::Ask(wire::Identity worker, bool holding,
                                                       std::uint64_t round) {
  wire::WantT want;
  want.worker = Box(worker);
  want.holding = holding;
  want.round = round;
  GRADWIRE_LET(response, client_->Call(0, std::move(want)));
  const auto* const offer = response.As<wire::OfferT>();
  return offer == nullptr ? std::nullopt : std::optional(*offer);
}

void DepositClient::Count(WorkerStats& stats) const {
  stats.bytes_pushed += client_->rpc().bytes_sent();
  stats.bytes_pulled += client_->rpc().bytes_received();
  stats.dense_bytes_pushed += dense_bytes_sent_;
  stats.dense_bytes_pulled += dense_bytes_received_;
}

}  // namespace gradwire

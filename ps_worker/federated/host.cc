#include "gradwire/ps_worker/federated/host.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "gradwire/base/limits.h"
#include "gradwire/base/log.h"
#include "gradwire/ps_worker/config/codec_options.h"
#include "gradwire/ps_worker/config/defaults.h"
#include "gradwire/ps_worker/config/parameters.h"
#include "gradwire/schema/buffers.h"
#include "gradwire/schema/round_plan.h"
#include "gradwire/schema/status_report.h"

namespace gradwire {
namespace {

// A mask may hold infinities from the start.
template <typename Number>
bool BecameNonFinite(const Buffer& before, const Buffer& after) {
  for (std::size_t at = 0; at < after.bytes.size(); at += sizeof(Number)) {
    Number value = 0;
    std::memcpy(&value, &after.bytes[at], sizeof value);
    if (!std::isfinite(value) &&
        std::memcmp(&after.bytes[at], &before.bytes[at], sizeof value) != 0)
      return true;
  }
  return false;
}

}  // namespace

Result<std::unique_ptr<Host>> Host::Create(HostConfig config,
                                           const std::vector<Parameter>& parameters, Extras extras,
                                           RpcClient& rpc, BlobStore& blobs) {
  GRADWIRE_LET(model, ModelOf(parameters, /*needs_values=*/true));
  if (const std::size_t bytes = AsBytes(PackExtras(extras)).size();
      bytes > kMaxFederatedBufferBytes) {
    return Error(StatusCode::kLimit, "the model's buffers take ", bytes, " bytes, and every push ",
                 "carries them whole; the limit is ", kMaxFederatedBufferBytes,
                 ". Make constant ones non-persistent, or set share_buffers to false");
  }
  GRADWIRE_TRY(BindLayers(parameters, model, config.settings));
  GRADWIRE_LET(shares, LayOut(model, static_cast<std::uint32_t>(rpc.shards())));
  return std::unique_ptr<Host>(new Host(std::move(config), std::move(model), std::move(shares),
                                        parameters, std::move(extras), rpc, blobs));
}

Host::Host(HostConfig config, Model model, std::vector<Share> shares,
           const std::vector<Parameter>& parameters, Extras extras, RpcClient& rpc,
           BlobStore& blobs)
    : Session(config, std::move(model), parameters, rpc, {}),
      config_(std::move(config)),
      store_(blobs),
      extras_(std::move(extras)),
      replica_buffer_(model_.elements()),
      change_buffer_(model_.elements(), /*stagger=*/1),
      parameters_(ByTensor(parameters, model_)),
      replica_(model_.Split(replica_buffer_.span())),
      change_(model_.Split(change_buffer_.span())),
      encoder_(config_.settings, model_, shares, config_.seed, pool_) {
  if (extras_.completes_model()) hello_.job->extras = PackExtras(extras_);
  for (std::size_t t = 0; t < parameters_.size(); ++t) {
    CopyFloats(parameters_[t], replica_[t]);
    const Encoder& sender = encoder_.memory();
    for (const auto array : {sender.accumulator(t), sender.momentum(t), sender.codec_state(t)}) {
      if (!array.empty()) memory_.push_back(array);
    }
  }
  for (Share& share : shares) Link(Replica(std::move(share), replica_, {}, pool_));
}

Task<> Host::Require(Status status) {
  if (!status.ok()) co_await rpc_.Fail(std::move(status));
  co_return true;
}

void Host::ResetParameters() {
  pool_.ForEach(replica_.size(), [&](std::size_t t, std::size_t /*lane*/) {
    CopyFloats(replica_[t], parameters_[t]);
  });
}

Task<> Host::EnterRound() {
  wire::RollT roll{.round = round_};
  for (const std::uint32_t client : Draw(config_.federated(), round_)) {
    if (std::ranges::binary_search(config_.clients, client)) roll.clients.push_back(client);
  }
  std::vector<Task<Message>> calls;
  for (std::size_t s = 0; s < links_.size() && !roll.clients.empty(); ++s) {
    calls.push_back(links_[s].Ask(roll));
  }
  std::vector<bool> awaited(roll.clients.size());
  counted_until_.clear();
  for (std::size_t s = 0; s < calls.size(); ++s) {
    Task<Message>& call = calls[s];
    const Message response = co_await call;
    const auto* const standing = response.As<wire::StandingT>();
    if (standing == nullptr || standing->awaited.size() != awaited.size() ||
        standing->pushed_until.size() != awaited.size()) {
      co_await rpc_.Unexpected(s, response);
    }
    for (std::size_t i = 0; i < awaited.size(); ++i) {
      awaited[i] = awaited[i] || standing->awaited[i];
      std::uint64_t& until = counted_until_[roll.clients[i]];
      until = std::max(until, standing->pushed_until[i]);
    }
  }
  drawn_.clear();
  for (std::size_t i = 0; i < awaited.size(); ++i) {
    const bool in_this_round = co_await Resume(roll.clients[i]);
    if (awaited[i] && !in_this_round) drawn_.push_back(roll.clients[i]);
  }
  ResetParameters();
  co_return true;
}

// Completes a push that an earlier process began. True if it was for this round.
Task<> Host::Resume(std::uint32_t client) {
  Result<bool> unsettled = store_.IsUnsettled(client);
  co_await Require(unsettled.status());
  if (!*unsettled) co_return false;
  Result<Client> woken = Wake(client);
  co_await Require(woken.status());
  const bool in_this_round = woken->dispatch && woken->dispatch->push.round == round_;
  if (!woken->dispatch) co_await Require(store_.Save(*woken, memory_));
  co_await Deliver(std::move(*woken));
  co_return in_this_round;
}

// Locks the client and gives it the recipe's memory.
Result<Client> Host::Wake(std::uint32_t client) {
  lock_.reset();
  GRADWIRE_LET(lock, store_.Lock(client));
  GRADWIRE_LET(woken, store_.Load(client, memory_));
  lock_ = std::move(lock);
  const std::uint64_t counted = counted_until_.at(client);
  if (counted <= woken.pushed_until) return std::move(woken);
  // A later push came from another memory, and may have sent what this one still holds.
  for (const std::span<float> array : memory_) ClearFloats(array);
  const wire::SettingsT& settings = config_.settings;
  const bool lossless = !settings.codecs && settings.density == 1 && settings.value_bits == 32;
  if (!lossless && !memory_.empty() && std::has_single_bit(++memories_lost_)) {
    LogWarning("client ", client, " starts without the residual of its push in round ", counted - 1,
               " (", memories_lost_, " such so far). To keep residuals, give each client the same ",
               "state_dir every time");
  }
  return Client{client, counted};
}

Status Host::CheckDue(std::int64_t client) const {
  if (std::ranges::binary_search(drawn_, client)) return {};
  return Error(StatusCode::kInvalidArgument, "client ", client,
               !std::ranges::binary_search(config_.clients, client)
                   ? " is not in this host's client_id"
               : counted_until_.contains(client) ? " has had its turn in this round"
                                                 : " is not drawn in this round",
               ". Train those that drawn lists");
}

Result<std::vector<Gradient>> Host::InputOf(const Contribution& contribution) {
  const auto& gradients = contribution.gradients;
  std::vector<Gradient> input(parameters_.size());
  if (!config_.federated().gradients) {
    if (!gradients.empty()) {
      return Error(StatusCode::kInvalidArgument, R"(gradients are for the recipe "gradient")");
    }
    pool_.ForEach(input.size(), [&](std::size_t t, std::size_t /*lane*/) {
      if (std::ranges::equal(AsBytes(parameters_[t]), AsBytes(replica_[t]))) return;
      std::ranges::transform(replica_[t], parameters_[t], change_[t].begin(), std::minus<>());
      input[t].values = change_[t];
    });
    return input;
  }
  if (gradients.size() != input.size() ||
      std::ranges::all_of(gradients, [](auto values) { return values.empty(); })) {
    return Error(StatusCode::kInvalidArgument, R"(in the recipe "gradient" a push needs the )",
                 "gradients of the ", input.size(), " parameters. Run the backward pass first");
  }
  for (std::size_t i = 0; i < input.size(); ++i)
    input[tensor_of_parameter_[i]].values = gradients[i];
  return input;
}

Result<Bytes> Host::BuffersOf(const Extras& extras) const {
  GRADWIRE_TRY(CheckSameBuffers(extras, extras_));
  for (std::size_t i = 0; i < extras.buffers.size(); ++i) {
    const Buffer& buffer = extras.buffers[i];
    if ((buffer.type == "F32" && BecameNonFinite<float>(extras_.buffers[i], buffer)) ||
        (buffer.type == "F64" && BecameNonFinite<double>(extras_.buffers[i], buffer))) {
      return Error(StatusCode::kNotFinite, "the buffer ", Quote(buffer.name), " has become NaN or ",
                   "infinite, so nothing was pushed. Check the client's data, or skip it");
    }
  }
  return ValuesOf(extras.buffers);
}

Status Host::PreparePass(std::int64_t client) {
  GRADWIRE_TRY(CheckDue(client));
  prepared_ = {static_cast<std::uint32_t>(client)};
  Dispatch& dispatch = prepared_.dispatch.emplace();
  dispatch.push.worker = Box(wire::Identity(hello_.worker->incarnation(), prepared_.id));
  dispatch.push.round = round_;
  dispatch.epochs = DescribeCopy().epochs;
  dispatch.updates.resize(links_.size());
  return {};
}

Status Host::Prepare(std::int64_t client, const Contribution& contribution, const Extras& extras) {
  GRADWIRE_TRY(PreparePass(client));
  Dispatch& dispatch = *prepared_.dispatch;
  if (config_.federated().weighted) {
    if (!contribution.samples) {
      return Error(StatusCode::kInvalidArgument, "the job is weighted, so a push needs samples");
    }
    GRADWIRE_TRY(SetCount("samples", *contribution.samples, dispatch.push.samples, 1));
  }
  if (!(contribution.lr_factor >= 1e-12 && contribution.lr_factor <= 100)) {
    return Error(StatusCode::kInvalidArgument, "lr_factor is ", contribution.lr_factor,
                 ", but must be from 1e-12 to 100");
  }
  GRADWIRE_LET(buffers, BuffersOf(extras));
  dispatch.push.buffers = std::move(buffers);
  GRADWIRE_LET(input, InputOf(contribution));

  GRADWIRE_LET(woken, Wake(prepared_.id));
  std::shared_ptr<void> lock = std::move(lock_);
  if (woken.dispatch) {
    return Error(StatusCode::kMismatch, "state_dir holds a push of client ", client, " that ",
                 "another process began, or whose saving failed. Give each client one host, and ",
                 "connect again to complete it");
  }
  // The shards apply the factor, so that what waits in a residual shrinks with the schedule.
  const double scale = config_.federated().gradients ? 1 : 1 / contribution.lr_factor;
  const SgdGroup group{.learning_rate = contribution.lr_factor};
  const Random random = Random(config_.seed).Fork(prepared_.id).Fork(round_);
  Result<wire::HyperT> hyper =
      encoder_.Compress(input, {&group, 1}, static_cast<float>(scale), round_,
                        RoundPlan::For(config_.settings, round_).density, random);
  GRADWIRE_TRY(hyper.status().Within(Cat("client ", client)));
  dispatch.push.hyper = Box(std::move(*hyper));
  for (ShardLink& link : links_) {
    dispatch.updates[link.shard()] = encoder_.UpdateFor(link.replica().share());
  }
  prepared_.pushed_until = round_ + 1;
  GRADWIRE_TRY(store_.Save(prepared_, memory_));
  lock_ = std::move(lock);

  ++stats_.pushes;
  stats_.dense_bytes_pushed += dispatch.push.buffers.size();
  for (const Gradient& each : input) stats_.dense_bytes_pushed += each.values.size_bytes();
  return {};
}

// From the frames and not from the recipe, since the push may be an earlier process's.
Status Host::HandBack(const Share& share, const Frames& frames) {
  GRADWIRE_LET(update, Update::Parse(frames, share.block_sizes, pool_));
  std::vector<Entries> scratch(pool_.threads());
  pool_.ForEach(share.blocks.size(), [&](std::size_t b, std::size_t lane) {
    const Block& block = share.blocks[b];
    const std::span<float> residual = encoder_.memory().accumulator(block.tensor);
    if (residual.empty()) return;
    update.Read(b, block.size, scratch[lane]);
    scratch[lane].AddTo(residual.subspan(block.start, block.size), 1);
  });
  return {};
}

// False if the shard does not count it.
Task<> Host::DeliverTo(ShardLink& link, const Dispatch& dispatch, bool& handed_back) {
  const std::size_t s = link.shard();
  if (dispatch.epochs.size() == links_.size() && dispatch.epochs[s] == link.welcome()->epoch) {
    Message request(dispatch.push, dispatch.updates[s]);
    wire::PushT& push = *request.As<wire::PushT>();
    push.epoch = dispatch.epochs[s];
    push.base = std::min(link.replica().round(), push.round);
    if (s != 0) push.buffers.clear();
    request.header.report = link.TakeReport();
    Message response = co_await rpc_.Call(s, std::move(request));
    if (const auto* const verdict = response.As<wire::OutcomeT>()) {
      if (!verdict->handed_back || !dispatch.push.hyper) co_return !verdict->handed_back;
      co_await Require(HandBack(link.replica().share(), dispatch.updates[s]));
      handed_back = true;
      co_return false;
    }
    co_await link.Absorb(std::move(response));
  }
  if (dispatch.push.hyper) {
    LogWarning(rpc_.Name(s), " has been re-seeded or resharded since client ",
               dispatch.push.worker->rank(), " pushed for round ", dispatch.push.round,
               ". That push may have counted, so it is not sent again");
  }
  co_return false;
}

Task<> Host::Deliver(Client client) {
  bool counted = true;
  bool handed_back = false;
  const std::optional<Dispatch> dispatch = std::exchange(client.dispatch, {});
  if (dispatch) {
    const auto deliver = [&](ShardLink& link) { return DeliverTo(link, *dispatch, handed_back); };
    counted = co_await ForAll(links_, deliver);
    reporting_ = false;
    if (!dispatch->push.hyper) co_return counted;
  }
  if (handed_back) {
    ++stats_.pushes_handed_back;
    co_await Require(store_.Save(client, memory_));
  }
  co_await Require(store_.Settle(client.id));
  lock_.reset();
  co_return counted;
}

Task<> Host::Send() {
  std::erase(drawn_, prepared_.id);
  pushed_in_round_ = true;
  const bool counted = co_await Deliver(std::move(prepared_));
  ResetParameters();
  co_return counted;
}

void Host::Attach(const wire::ReportT& report) {
  if (report.scalars.empty()) return;
  reporting_ = true;
  Session::Attach(report);
}

Task<> Host::Leave(bool finished) {
  if (finished) ResetParameters();
  if (!finished && !reporting_) co_return true;
  co_await LeaveShards(finished);
  reporting_ = false;
  co_return true;
}

FederationStats Host::stats() const {
  FederationStats stats = stats_;
  CountTraffic(stats);
  stats.compression_ratio = CompressionRatio(stats.dense_bytes_pushed + stats.dense_bytes_pulled,
                                             stats.bytes_pushed + stats.bytes_pulled);
  return stats;
}

}  // namespace gradwire

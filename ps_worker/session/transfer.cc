#include "gradwire/ps_worker/session/transfer.h"

#include "gradwire/base/hash.h"
#include "gradwire/base/log.h"
#include "gradwire/base/random.h"

namespace gradwire {

Task<> Transfer::Acknowledged(Message request) {
  const Message response = co_await rpc_.Call(shard_, std::move(request));
  co_return response.As<wire::DoneT>() != nullptr;
}

Task<Message> Describe(RpcClient& rpc, std::size_t shard) {
  wire::DescribeT describe;
  describe.place = Box(wire::Place(shard, rpc.shards()));
  co_return co_await rpc.Call(shard, std::move(describe));
}

void ShowArrival(RpcClient& rpc, std::size_t shard, const wire::LackT& lack) {
  rpc.progress().Set(shard, "waiting for the model to reach the shards",
                     lack.total_bytes - lack.owed_bytes, lack.total_bytes);
}

Task<> Transfer::Announce(wire::UploadT upload) {
  upload.uploader = id_;
  upload.place = Box(wire::Place(shard_, rpc_.shards()));
  return Acknowledged(std::move(upload));
}

void Transfer::FitPages(Millis last_page_took) {
  constexpr Millis kNearby{20};
  const Millis round_trip = rpc_.round_trip(shard_);
  if (round_trip < kNearby) return;
  const Millis flowed = std::max(last_page_took - round_trip, Millis(1));
  page_bytes_ = std::clamp<std::size_t>(page_bytes_ * kRoundTripsPerPage * round_trip / flowed,
                                        kPageBytes, kLargestPageBytes);
}

Task<> Transfer::Stage(wire::UploadT upload, std::optional<Millis> longest) {
  bool accepted = co_await Announce(std::move(upload));
  const std::span slices(replica_.slices());
  Stubs stubs = replica_.MakeStubs(0, /*all=*/false);
  std::uint64_t due = SliceBytes(slices);
  for (const auto& [block, stub] : stubs) due -= slices[block].size_bytes();
  const Millis start = rpc_.now();
  std::uint64_t sent = 0;
  for (std::size_t first = 0; accepted && first < slices.size();) {
    rpc_.progress().Set(shard_, "uploading the model", SliceBytes(slices.first(first)),
                        SliceBytes(slices));
    // The first few pages tell little, since TCP starts slowly.
    const Millis spent = rpc_.now() - start;
    if (longest && spent >= *longest / 4 && spent * due >= *longest * sent) {
      stubs.merge(replica_.MakeStubs(first, /*all=*/true));
      longest.reset();
    }
    const wire::UploadPageT page{.uploader = id_, .first = static_cast<std::uint32_t>(first)};
    Message request(
        page, ReadPage(slices, longest ? std::min<std::size_t>(sent, page_bytes_) : page_bytes_,
                       first, stubs));
    first += request.payload.size();
    const std::size_t bytes = TotalBytes(request.payload);
    sent += bytes;
    dense_bytes_sent_ += bytes;
    const Millis since = rpc_.now();
    accepted = co_await Acknowledged(std::move(request));
    if (bytes >= page_bytes_) FitPages(rpc_.now() - since);
  }
  rpc_.progress().End(shard_, accepted);
  co_return accepted;
}

Task<> Transfer::Commit(std::uint64_t generation) {
  return Acknowledged(
      wire::CommitT{.uploader = id_, .generation = generation, .hash = replica_.Hash()});
}

Task<> Transfer::Open(std::uint64_t epoch, bool observer) {
  // The parts of a rank upload together, but each reads by itself.
  const std::uint64_t part = rpc_.options().part.value_or(wire::Part()).index();
  pull_ = wire::PullT{.reader = id_ + 2 * part,
                      .epoch = epoch,
                      .observer = observer,
                      .opening = true,
                      .hash = replica_.Hash(),
                      .whole = needs_frozen_};
  Message response = co_await rpc_.Call(shard_, pull_);
  for (const Millis since = rpc_.now(); response.As<wire::LackT>() != nullptr;) {
    const wire::LackT lack = *response.As<wire::LackT>();
    if (lack.orphaned) {
      co_await rpc_.Fail(Error(StatusCode::kNotFound, "the workers of job ",
                               Quote(rpc_.options().job),
                               " stopped before its first weights had reached ", rpc_.Name(shard_),
                               ". Restart all of them, which starts it anew"));
    }
    ShowArrival(rpc_, shard_, lack);
    const std::string reason =
        needs_frozen_
            ? Cat("this model's frozen parameters are not those of job ", Quote(rpc_.options().job),
                  ", and no running worker has sent the job's. Load the ones that it was created "
                  "with")
            : Cat("no worker has sent ", rpc_.Name(shard_), " the rest of the first weights");
    co_await rpc_.Retry(shard_, since, reason);
    response = co_await rpc_.Call(shard_, pull_);
    if (response.As<wire::LackT>() == nullptr) rpc_.progress().End(shard_, /*whole=*/true);
  }
  const auto* const page = response.As<wire::PageT>();
  if (page == nullptr) co_return false;
  pinned_hash_ = page->hash;
  same_ = page->hash == pull_.hash;
  pinned_ = !same_;
  pull_.opening = false;
  pull_.round = page->round;
  co_return true;
}

Task<Message> Transfer::DeltasSince(std::uint64_t base) {
  wire::CatchUpT catch_up;
  catch_up.worker = Box(wire::Identity());
  catch_up.epoch = pull_.epoch;
  catch_up.base = base;
  co_return co_await rpc_.Call(shard_, std::move(catch_up));
}

Task<> Transfer::Approach() {
  if (same_ || replica_.round() >= pinned_round()) co_return same_;
  const Message outcome = co_await DeltasSince(replica_.round());
  if (outcome.As<wire::OutcomeT>() == nullptr) co_return false;
  const Status applied = replica_.Apply(outcome, pinned_round());
  if (!applied.ok()) co_await rpc_.Fail(applied.Within(rpc_.Name(shard_)));
  same_ = replica_.round() == pinned_round() && replica_.Hash() == pinned_hash_;
  co_return same_;
}

Task<Message> Transfer::PullPage(std::size_t first) {
  pull_.first = static_cast<std::uint32_t>(first);
  pull_.page_bytes = static_cast<std::uint32_t>(page_bytes_);
  co_return co_await rpc_.Call(shard_, pull_);
}

bool Transfer::TakeStubs(const Frames& page, std::size_t first) {
  for (std::size_t b = first; b < first + page.size(); ++b) {
    const std::optional<Stub> stub = Stub::From(page[b - first].view());
    if (!stub) {
      if (b < replica_.share().blocks.size()) replica_.Thaw(b);
    } else if (pull_.observer) {
      left_out_[b] = *stub;
    } else if (stub->hash != Hash(AsBytes(replica_.slices()[b]))) {
      LogInfo("this model's frozen parameters differ from the job's, so another worker must ",
              "upload those. To save that, give every rank the same");
      needs_frozen_ = true;
      return false;
    }
  }
  return true;
}

Task<> Transfer::Fetch(std::string quantization) {
  left_out_.clear();
  const bool exact = same_ || quantization.empty();
  pull_.quantization = std::move(quantization);
  const std::span slices(replica_.slices());
  for (std::size_t first = 0; !same_ && first < slices.size();) {
    rpc_.progress().Set(shard_, "downloading the model", SliceBytes(slices.first(first)),
                        SliceBytes(slices));
    const Millis since = rpc_.now();
    Message response = co_await PullPage(first);
    if (response.As<wire::PageT>() == nullptr) {
      rpc_.progress().End(shard_, /*whole=*/false);
      co_return false;
    }
    FitPages(rpc_.now() - since);
    Disown();
    if (first == 0) replica_.NoteAll();
    Status written = exact ? Status() : DequantizePage(slices.subspan(first), response.payload);
    if (written.ok())
      written = WritePage(response.payload, slices.subspan(first), /*may_have_stubs=*/true);
    if (!written.ok()) co_await rpc_.Fail(written.Within(rpc_.Name(shard_)));
    if (!TakeStubs(response.payload, first)) {
      rpc_.progress().End(shard_, /*whole=*/false);
      co_return false;
    }
    first += response.payload.size();
    dense_bytes_received_ += TotalBytes(response.payload);
  }
  rpc_.progress().End(shard_, /*whole=*/true);
  if (exact && !same_ && replica_.Hash(left_out_) != pinned_hash_) {
    co_await rpc_.Fail(Error(StatusCode::kCorrupt, "the weights from ", rpc_.Name(shard_),
                             " have a wrong hash. Does something else write to the model?"));
  }
  replica_.set_round(pinned_round());
  intact_ = exact;
  if (exact) replica_.SetEpoch(pull_.epoch);
  if (pinned_) co_await PullPage(slices.size());
  co_return true;
}

Result<std::vector<Transfer>> TransfersOf(RpcClient& rpc, std::uint64_t seed, const Model& model,
                                          const Slices& tensors, const Slices& decay_momentum,
                                          ThreadPool& pool) {
  GRADWIRE_LET(shares, LayOut(model, static_cast<std::uint32_t>(rpc.shards())));
  const std::uint64_t id = Random(seed).NextId();
  std::vector<Transfer> transfers;
  transfers.reserve(shares.size());
  for (Share& share : shares) {
    transfers.emplace_back(rpc, transfers.size(),
                           Replica(std::move(share), tensors, decay_momentum, pool), id);
  }
  return transfers;
}

Task<> UploadAll(std::vector<Transfer>& transfers, wire::UploadT upload,
                 std::vector<std::uint64_t> replaces) {
  const auto stage = [&](Transfer& transfer) {
    upload.replaces = replaces[transfer.shard()];
    return transfer.Stage(upload);
  };
  const auto commit = [&](Transfer& transfer) { return transfer.Commit(upload.job->generation); };
  const bool staged = co_await ForAll(transfers, stage);
  if (!staged) co_return false;
  co_return co_await ForAll(transfers, commit);
}

}  // namespace gradwire

#include "gradwire/collectives/plan/dense_sums.h"

#include "gradwire/compression/simd/kernels.h"

namespace gradwire::collectives {
namespace {

constexpr std::size_t kPieceValues = kMaxBodyBytes / sizeof(float);

// Even an empty vector has one, so that no rank can finish a round alone.
std::size_t PieceCount(std::size_t values) {
  return std::max<std::size_t>(1, (values + kPieceValues - 1) / kPieceValues);
}

template <typename Float>
std::span<Float> PieceOf(std::span<Float> values, std::size_t piece) {
  return values.subspan(piece * kPieceValues,
                        std::min(kPieceValues, values.size() - piece * kPieceValues));
}

void SendPiece(Mailbox& mailbox, Rank to, const Frame& piece) {
  mailbox.Send(to, piece, piece.size() / sizeof(float));
}

void SendPieces(Mailbox& mailbox, Rank to, std::span<const float> values) {
  for (std::size_t p = 0; p < PieceCount(values.size()); ++p) {
    SendPiece(mailbox, to, CopyToFrame(PieceOf(values, p)));
  }
}

void SendDown(Mailbox& mailbox, const Branch& branch, const Frame& piece) {
  for (const Rank member : branch.members) {
    if (member != branch.rank) SendPiece(mailbox, member, piece);
  }
}

// In the order given. A received frame has no alignment, so each is copied first.
void AddUp(std::span<const ByteView> parts, std::span<float> sum, Floats& scratch) {
  scratch.resize(sum.size());
  ReadFloats(parts[0], sum);
  for (const ByteView part : parts.subspan(1)) {
    ReadFloats(part, scratch);
    simd::AddScaled(scratch, 1, sum.data());
  }
}

void PlanDescent(Plan& plan, Mailbox& mailbox, const Branch& branch, std::span<float> out) {
  PlanReceive(plan, mailbox, branch.parent, PieceCount(out.size()),
              [&mailbox, branch, out](std::size_t p, const Frame& body) {
                GRADWIRE_TRY(CheckBytes(branch.parent, body, PieceOf(out, p).size_bytes()));
                SendDown(mailbox, branch, body);
                ReadFloats(body.view(), PieceOf(out, p));
                return Status();
              });
}

}  // namespace

Branch Branch::Of(const Topology& topology, Rank root, Rank rank) {
  const std::vector<Rank> parents = topology.Parents(root);
  Branch branch{{}, rank, parents[rank]};
  for (Rank other = 0; other < parents.size(); ++other) {
    if (other == rank || parents[other] == rank) branch.members.push_back(other);
  }
  return branch;
}

void PlanReceive(Plan& plan, Mailbox& mailbox, Rank from, std::size_t count,
                 std::function<Status(std::size_t number, const Frame& body)> use) {
  plan.Await([=, &mailbox, number = std::size_t{0}]() mutable -> Result<bool> {
    for (; number < count; ++number) {
      const Delivery delivery = mailbox.Take(from);
      if (delivery.state != Delivery::kArrived) return false;
      GRADWIRE_TRY(use(number, delivery.body));
    }
    return true;
  });
}

void PlanTreeSum(Plan& plan, Mailbox& mailbox, const Branch& branch, std::span<const float> in,
                 std::span<float> out) {
  const bool root = branch.parent == branch.rank;
  plan.Await([=, &mailbox, p = std::size_t{0}, held = Frames(), parts = std::vector<ByteView>(),
              scratch = Floats()]() mutable -> Result<bool> {
    for (; p < PieceCount(in.size()); ++p, held.clear(), parts.clear()) {
      const std::span<const float> own = PieceOf(in, p);
      while (parts.size() < branch.members.size()) {
        const Rank member = branch.members[parts.size()];
        if (member != branch.rank) {
          const Delivery delivery = mailbox.Take(member);
          if (delivery.state != Delivery::kArrived) return false;
          GRADWIRE_TRY(CheckBytes(member, delivery.body, own.size_bytes()));
          held.push_back(delivery.body);
        }
        parts.push_back(member == branch.rank ? AsBytes(own) : held.back().view());
      }
      Floats sum(own.size());
      AddUp(parts, sum, scratch);
      if (root) {
        CopyFloats(sum, PieceOf(out, p));
        SendDown(mailbox, branch, FrameOf(std::move(sum)));
      } else {
        SendPiece(mailbox, branch.parent, FrameOf(std::move(sum)));
      }
    }
    return true;
  });
  if (!root) PlanDescent(plan, mailbox, branch, out);
}

void PlanBroadcast(Plan& plan, Mailbox& mailbox, const Branch& branch, std::span<float> values) {
  if (branch.parent != branch.rank) return PlanDescent(plan, mailbox, branch, values);
  plan.Do([&mailbox, branch, values] {
    for (std::size_t p = 0; p < PieceCount(values.size()); ++p) {
      SendDown(mailbox, branch, CopyToFrame(PieceOf(values, p)));
    }
  });
}

void PlanRingSum(Plan& plan, Mailbox& mailbox, Place place, std::span<const float> in,
                 std::span<float> out) {
  const std::size_t n = place.world_size;
  const Rank from = Before(place, 1);
  plan.Do([=, &mailbox] { SendPieces(mailbox, After(place), ChunkOf(in, place.rank, n)); });
  for (std::size_t hop = 1; hop <= 2 * (n - 1); ++hop) {
    const std::span<const float> own = ChunkOf(in, Before(place, hop), n);
    const std::span<float> total = ChunkOf(out, Before(place, hop), n);
    const auto pass_on = [=, &mailbox](std::size_t p, Frame piece) {
      GRADWIRE_TRY(CheckBytes(from, piece, PieceOf(own, p).size_bytes()));
      if (hop < n) {
        Floats sum(PieceOf(own, p).size());
        ReadFloats(piece.view(), sum);
        simd::AddScaled(PieceOf(own, p), 1, sum.data());
        piece = FrameOf(std::move(sum));
      }
      if (hop < 2 * (n - 1)) SendPiece(mailbox, After(place), piece);
      if (hop >= n - 1) ReadFloats(piece.view(), PieceOf(total, p));
      return Status();
    };
    PlanReceive(plan, mailbox, from, PieceCount(own.size()), pass_on);
  }
}

void PlanBigRingSum(Plan& plan, Mailbox& mailbox, Place place, std::span<const float> in,
                    std::span<float> out) {
  const std::size_t n = place.world_size;
  const std::size_t pieces = PieceCount(in.size());
  // All are kept, since only a sum in rank order has the same bits on every rank.
  const auto held = std::make_shared<std::vector<Frames>>(n);
  plan.Do([=, &mailbox] {
    for (std::size_t p = 0; p < pieces; ++p) {
      SendPiece(mailbox, After(place),
                (*held)[place.rank].emplace_back(CopyToFrame(PieceOf(in, p))));
    }
  });
  for (std::size_t hop = 1; hop < n; ++hop) {
    const auto keep = [=, &mailbox](std::size_t p, const Frame& piece) {
      GRADWIRE_TRY(CheckBytes(Before(place, 1), piece, PieceOf(in, p).size_bytes()));
      if (hop < n - 1) SendPiece(mailbox, After(place), piece);
      (*held)[Before(place, hop)].push_back(piece);
      return Status();
    };
    PlanReceive(plan, mailbox, Before(place, 1), pieces, keep);
  }
  plan.Do([=] {
    Floats scratch;
    std::vector<ByteView> parts(n);
    for (std::size_t p = 0; p < pieces; ++p) {
      for (std::size_t rank = 0; rank < n; ++rank) parts[rank] = (*held)[rank][p].view();
      AddUp(parts, PieceOf(out, p), scratch);
    }
  });
}

}  // namespace gradwire::collectives

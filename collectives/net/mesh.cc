#include "gradwire/collectives/net/mesh.h"

#include <unistd.h>

#include "gradwire/base/random.h"

namespace gradwire::collectives {
namespace {

constexpr Millis kTendInterval{10};
constexpr Millis kJoinInterval{200};
constexpr double kInterruptSeconds = 0.05;
constexpr int kPacketsInOneGo = 8;

}  // namespace

Mesh::Mesh(Arrival arrival, std::unique_ptr<Dialer> dialer, const PeerOptions& options)
    : place_(arrival.place),
      process_(getpid()),
      options_(options),
      board_({place_, static_cast<std::uint32_t>(FreshSeed()) | 1, FromSeconds(options.timeout),
              FromSeconds(options.round_timeout), arrival.token.has_value()}),
      roster_(std::move(arrival.roster)),
      must_join_(arrival.must_join),
      dialer_(std::move(dialer)),
      listener_(std::move(arrival.listener)),
      thread_([this] { Serve(); }) {}

Result<std::shared_ptr<Mesh>> Mesh::Connect(const PeerOptions& options) {
  GRADWIRE_LET(arrival, Arrival::From(options));
  // The link's window bounds the queue, which must not drop what the window allows.
  GRADWIRE_LET(dialer, Dialer::Create({}, arrival.token, 4 * Link::kWindowPackets));
  const auto destroy = [](Mesh* mesh) {
    if (!mesh->usable()) return;
    mesh->options_.interrupted = {};
    std::ignore = mesh->Close(kPartingPatience);
    delete mesh;
  };
  const std::shared_ptr<Mesh> mesh(new Mesh(std::move(arrival), std::move(dialer), options),
                                   destroy);
  GRADWIRE_TRY(mesh->RunUntil([&] { return mesh->AllJoined(); }));
  return mesh;
}

bool Mesh::usable() const { return getpid() == process_; }

Status Mesh::RunUntil(const std::function<Result<bool>()>& work) {
  const Stopwatch elapsed;
  double next_poll = kInterruptSeconds;
  std::unique_lock lock(mutex_);
  while (true) {
    const std::uint64_t seen = stirs_;
    lock.unlock();
    GRADWIRE_LET(done, work());
    if (done) return {};
    if (options_.interrupted && elapsed() >= next_poll) {
      if (options_.interrupted()) return Error(StatusCode::kCancelled, "a wait was interrupted");
      next_poll = elapsed() + kInterruptSeconds;
    }
    lock.lock();
    stirred_.wait_for(lock, kTendInterval, [&] { return stirs_ != seen; });
  }
}

Result<bool> Mesh::AllJoined() {
  const std::lock_guard lock(mutex_);
  const std::vector<Rank> missing = roster_.missing();
  if (missing.empty() && !must_join_) return true;
  PeerDirectory& contacts = board_.contacts();
  if (place_.rank != 0) GRADWIRE_TRY(contacts.known.contains(0) ? contacts.Check(0) : Status());
  for (const auto& [peer, contact] : contacts.known) GRADWIRE_TRY(contact.failure);
  if (contacts.now < contacts.timeout + (place_.rank == 0 ? Millis(0) : kJoinInterval))
    return false;
  return Error(StatusCode::kUnavailable, missing.size() > 1 ? "ranks " : "rank ",
               missing.empty() ? "0" : Join(missing), " did not join within ",
               ToSeconds(contacts.timeout),
               " s. Check that all ranks have started and can reach rank 0, or raise timeout");
}

Status Mesh::Drain(Millis patience) {
  std::map<Rank, std::uint64_t> sent;
  const Millis since = With([&](Router& board) {
    for (const auto& [peer, contact] : board.contacts().known) sent[peer] = contact.link.queued();
    return board.contacts().now;
  });
  return RunUntil([&]() -> Result<bool> {
    const std::lock_guard lock(mutex_);
    const PeerDirectory& contacts = board_.contacts();
    for (const auto& [peer, count] : sent) {
      const Contact& contact = contacts.known.at(peer);
      if (stop_ || contact.link.acknowledged() >= count || contact.left) continue;
      // A peer that has gone may not have got its last acknowledgement out.
      const Millis limit = contact.trouble.empty() ? patience : kPartingPatience;
      if (contacts.now - contact.heard_at >= limit || !contacts.Check(peer).ok()) continue;
      if (contacts.Waited(since) < contacts.round_timeout) return false;
      return Error(StatusCode::kUnavailable, contacts.Name(peer), " has not taken this rank's ",
                   "last messages in ", ToSeconds(contacts.round_timeout), " s");
    }
    return true;
  });
}

Status Mesh::Close(Millis patience) {
  With([](Router& board) { board.Leave(); });
  Status status = Drain(patience);
  std::call_once(stopped_, [this] {
    stop_ = true;
    thread_.join();
    listener_.reset();
    const std::lock_guard lock(mutex_);
    dialer_.reset();
  });
  return status;
}

void Mesh::Serve() {
  Ticker ticker;
  Millis tend_at{0};
  while (!stop_) {
    listener_->Wait(kTendInterval);
    const std::lock_guard lock(mutex_);
    const Millis now = board_.contacts().now += ticker.Lap();
    Peer sender;
    Frames frames;
    int packets = 0;
    for (; packets < kPacketsInOneGo && listener_->Receive(sender, frames); ++packets) {
      OnPacket(sender, frames);
    }
    if (now >= tend_at) {
      TendConnections();
      BeatBackwards();
      tend_at = now + kTendInterval;
    }
    SendAll();
    if (packets == 0) continue;
    ++stirs_;
    stirred_.notify_all();
  }
}

void Mesh::OnPacket(const Peer& sender, const Frames& frames) {
  Result<Packet> packet = Packet::Decode(frames);
  Status status = packet.status();
  if (!sender.admin) status = Error(StatusCode::kDenied, "a job token does not open a rank");
  if (status.ok()) status = board_.Admit(packet->header);
  if (status.ok() && packet->header.kind == PacketKind::kJoin) status = OnJoin(sender, *packet);
  if (!status.ok()) {
    return listener_->Send(sender, Packet::Telling(PacketKind::kRefusal, status).Encode());
  }
  board_.Receive(*packet);
  const auto& known = board_.contacts().known;
  const auto contact = known.find(packet->header.from);
  if (contact != known.end() && contact->second.session == packet->header.session) {
    routes_[contact->first] = sender;
  }
}

Status Mesh::OnJoin(const Peer& sender, const Packet& join) {
  const Rank rank = join.header.from;
  if (place_.rank != 0 || rank >= place_.world_size || !roster_.Add(rank, join.text())) {
    return Error(StatusCode::kFenced, "rank ", place_.rank, " already knows another process as ",
                 "rank ", rank, ". Give each process its own rank");
  }
  const Frames answer =
      Packet{{.kind = PacketKind::kRoster}, Frame::CopyOf(AsBytes(roster_.Text()))}.Encode();
  joiners_[rank] = sender;
  if (!roster_.missing().empty()) {
    listener_->Send(sender, answer);  // So that it can say who is missing.
    return {};
  }
  for (const auto& [joiner, route] : std::exchange(joiners_, {})) listener_->Send(route, answer);
  return {};
}

void Mesh::OnAnswer(Rank peer, const Frames& frames) {
  PeerDirectory& contacts = board_.contacts();
  Contact& contact = contacts[peer];
  Result<Packet> answer = Packet::Decode(frames);
  if (answer.ok() && answer->header.kind == PacketKind::kBeat) {
    contact.heard_at = contacts.now;
  } else if (answer.ok() && answer->header.kind == PacketKind::kRoster) {
    contact.heard_at = contacts.now;
    if (peer != 0) return;
    roster_.AddAll(answer->text());
    must_join_ = !roster_.missing().empty();
  } else if (contact.failure.ok()) {
    contact.failure = (answer.ok() ? answer->told() : answer.status())
                          .Within(Cat(contacts.Name(peer), " refused rank ", place_.rank));
  }
}

void Mesh::TendConnections() {
  PeerDirectory& contacts = board_.contacts();
  dialer_->Receive(Millis(0), [this](std::size_t connection, const Frames& frames) {
    OnAnswer(dialed_[connection], frames);
  });
  for (const auto& [peer, connection] : connections_) {
    Contact& contact = contacts[peer];
    contact.trouble = dialer_->trouble(connection);
    if (!dialer_->rejected(connection) || !contact.failure.ok()) continue;
    contact.failure = Error(StatusCode::kDenied, contacts.Name(peer), ": ", contact.trouble);
  }
  if (!must_join_ || contacts.now < join_at_) return;
  if (!contacts[0].trouble.empty() || !connections_.contains(0)) return;
  Packet join{{.kind = PacketKind::kJoin}, Frame::CopyOf(AsBytes(roster_[place_.rank].ToString()))};
  board_.Address(join.header, 0);
  dialer_->Send(connections_[0], join.Encode());
  join_at_ = contacts.now + kJoinInterval;
}

// On a slow link one packet can outlast the timeout, and the beats queue behind it. Nothing large
// goes the other way on the connection that the peer has dialed.
void Mesh::BeatBackwards() {
  PeerDirectory& contacts = board_.contacts();
  if (contacts.now < beat_at_) return;
  beat_at_ = contacts.now + Link::kBeatInterval;
  for (const auto& [peer, route] : routes_) {
    const Contact& contact = contacts[peer];
    if (contact.trouble.empty() && contact.link.backlog_bytes() > 0) {
      listener_->Send(route, Packet().Encode());
    }
  }
}

void Mesh::SendAll() {
  if (!dialer_) return;
  for (auto& [peer, contact] : board_.contacts().known) {
    if (!roster_.knows(peer)) continue;
    const auto [connection, is_new] = connections_.try_emplace(peer, dialed_.size());
    if (is_new) {
      dialer_->Add(roster_[peer]);
      dialed_.push_back(peer);
      contact.address = roster_[peer].ToString();
      contact.trouble = dialer_->trouble(connection->second);
    }
    // What is queued on a connection that then fails would have to be sent again.
    if (!contact.trouble.empty()) continue;
    while (const std::optional<Packet> packet = board_.Next(peer)) {
      dialer_->Send(connection->second, packet->Encode());
    }
  }
}

}  // namespace gradwire::collectives

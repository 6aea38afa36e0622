#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "gradwire/base/status.h"

// docs/reference/collectives.md explains the options of this folder. Their fields are only ever
// appended.
namespace gradwire {
namespace collectives {
class Mesh;
class Operation;
}  // namespace collectives

// What is left unset comes from the environment.
struct PeerOptions {
  std::optional<std::string> peers;  // "host:port,host:port" in rank order.
  std::optional<std::int64_t> rank;
  std::optional<std::int64_t> world_size;

  // These go with `peers`.
  std::string listen;  // By default, this rank's port among `peers`.
  std::string token;
  std::string token_file;
  bool insecure = false;

  // In seconds: without a sign of life from a peer, and for a live one to take its turn.
  double timeout = 300;
  double round_timeout = 7200;

  // Without `peers`, how rank 0 tells the others where it is, through some store that they share.
  std::function<Status(const std::string& offer)> publish;  // Called on rank 0.
  std::function<Result<std::string>()> fetch;               // Called on the others; may block.

  // Polled during waits. Returning true ends the wait, and its operation, with kCancelled.
  std::function<bool()> interrupted;
};

// Of one operation on one rank.
struct PeerStats {
  std::uint64_t steps = 0;

  // Its messages as they go into TCP, headers and encryption included, and what float32 values
  // would have taken in the same messages.
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  std::uint64_t dense_bytes_sent = 0;
  double compression_ratio = 0;

  std::uint64_t messages_dropped = 0;

  // The L2 distance, in the last exchange, from what this rank's neighbours know of its values to
  // the weighted mean of the neighbourhood.
  double neighbour_distance = 0;
  double wait_seconds = 0;
};

// One rank's connections to the others, which its operations share. A rank connects only to those
// that an operation makes its neighbours. Copies are the same group, and any thread may use one.
//
// All ranks must open the same operations for each tag, and make the same calls on each, in the
// same order. A call that fails on its arguments changes nothing. Any other failure is final for
// the operation, and reaches the other ranks.
class PeerGroup {
 public:
  // Listens, and without `peers` waits until all ranks have told rank 0 their addresses.
  static Result<PeerGroup> Connect(const PeerOptions& options);

  [[nodiscard]] std::uint32_t rank() const;
  [[nodiscard]] std::uint32_t world_size() const;

  // False once it is closed, or has lost a peer.
  [[nodiscard]] bool healthy() const;

  // The statistics of the open operations, in Prometheus's text format.
  [[nodiscard]] std::string Metrics() const;

  // Ends the open operations, and waits until the peers have all that was sent to them. The last
  // copy's destructor does too, but gives up on a silent peer sooner.
  Status Close() const;

 private:
  friend class collectives::Operation;
  explicit PeerGroup(std::shared_ptr<collectives::Mesh> mesh) : mesh_(std::move(mesh)) {}

  std::shared_ptr<collectives::Mesh> mesh_;
};

// What all operations have. Use each from one thread at a time, apart from these calls.
class PeerOperation {
 public:
  PeerOperation(const PeerOperation&) = delete;
  PeerOperation& operator=(const PeerOperation&) = delete;
  virtual ~PeerOperation();

  [[nodiscard]] PeerStats stats() const;
  [[nodiscard]] bool closed() const;

  // Shows a value of the caller's, such as its loss, among the group's metrics.
  Status Report(std::string_view name, double value);

  // Frees the tag, and waits until the peers have all that was sent to them. Ranks that still need
  // this one get an error. The destructor does the same without the wait.
  Status Close();

 protected:
  explicit PeerOperation(std::unique_ptr<collectives::Operation> operation);
  [[nodiscard]] collectives::Operation& operation() const { return *operation_; }

 private:
  std::unique_ptr<collectives::Operation> operation_;
};

}  // namespace gradwire

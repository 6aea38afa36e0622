#pragma once

#include <functional>
#include <memory>

#include "gradwire/schema/message_generated.h"
#include "gradwire/transport/address.h"

namespace gradwire {

// Serves the live page, the metrics and the probes from threads of its own. It changes nothing.
class HttpEndpoint {
 public:
  using Source = std::function<wire::ShardStatusT()>;

  // Answers / and /healthz at once, and the rest with 503 until SetSource.
  static Result<std::unique_ptr<HttpEndpoint>> Start(const Address& address);
  ~HttpEndpoint();

  [[nodiscard]] const Address& address() const;

  // `source` is called from any thread, until it is replaced. An empty one means "not ready".
  void SetSource(Source source);

 private:
  struct State;
  explicit HttpEndpoint(std::unique_ptr<State> state);

  std::unique_ptr<State> state_;
};

}  // namespace gradwire

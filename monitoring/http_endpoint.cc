#include "gradwire/monitoring/http_endpoint.h"

#include <httplib.h>

#include <condition_variable>
#include <semaphore>
#include <shared_mutex>

#include "gradwire/base/text.h"
#include "gradwire/monitoring/live_page.h"
#include "gradwire/monitoring/metrics.h"
#include "gradwire/monitoring/timeline.h"
#include "gradwire/schema/status_report.h"

namespace gradwire {
namespace {

constexpr std::size_t kThreads = 4;
constexpr int kUnavailable = 503;
constexpr std::chrono::seconds kSampleInterval{1};

// The page loads nothing and talks only to its shard.
constexpr const char* kPagePolicy =
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:";

// Each request that waits has a descriptor. So once a few do, the rest wait to be accepted.
class BoundedPool final : public httplib::TaskQueue {
 public:
  // void in cpp-httplib 0.11. In later ones it is bool, and always true of a pool with no limit.
  using Queued = decltype(std::declval<httplib::TaskQueue&>().enqueue({}));

  Queued enqueue(std::function<void()> request) override {
    places_.acquire();
    return pool_.enqueue([this, request = std::move(request)] {
      request();
      places_.release();
    });
  }

  void shutdown() override { pool_.shutdown(); }

 private:
  std::counting_semaphore<> places_{2 * kThreads};
  httplib::ThreadPool pool_{kThreads};
};

}  // namespace

struct HttpEndpoint::State {
  void Route(const std::string& path, const char* content_type,
             std::function<std::string()> render) {
    server.Get(path, [this, content_type, render = std::move(render)](const httplib::Request&,
                                                                      httplib::Response& response) {
      const std::shared_lock lock(mutex);
      if (source) return response.set_content(render(), content_type);
      response.status = kUnavailable;
      response.set_content("not ready\n", "text/plain");
    });
  }

  void SampleUntil(const std::stop_token& stop) {
    std::condition_variable_any sleeper;
    std::shared_lock lock(mutex);
    while (!sleeper.wait_for(lock, stop, kSampleInterval, [&] { return stop.stop_requested(); })) {
      const auto now = std::chrono::system_clock::now().time_since_epoch();
      if (source) timeline.Add(source(), std::chrono::duration<double>(now).count());
    }
  }

  httplib::Server server;
  Address address;
  std::shared_mutex mutex;
  Source source;
  Timeline timeline;
  std::thread thread;
  std::jthread sampler;
};

HttpEndpoint::HttpEndpoint(std::unique_ptr<State> state) : state_(std::move(state)) {}

HttpEndpoint::~HttpEndpoint() {
  state_->server.stop();
  state_->thread.join();
}

Result<std::unique_ptr<HttpEndpoint>> HttpEndpoint::Start(const Address& address) {
  GRADWIRE_LET(resolved, Resolve(address));
  auto owner = std::make_unique<State>();
  State& state = *owner;
  httplib::Server& server = state.server;
  server.new_task_queue = [] { return new BoundedPool(); };
  server.set_payload_max_length(0);
  server.set_keep_alive_max_count(1);
  // The default adds SO_REUSEPORT, with which two shards would share a port in silence.
  server.set_socket_options([](socket_t socket) {
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  server.Get("/healthz", [](const httplib::Request&, httplib::Response& response) {
    response.set_content("ok\n", "text/plain");
  });
  server.Get("/", [](const httplib::Request&, httplib::Response& response) {
    response.set_header("Content-Security-Policy", kPagePolicy);
    response.set_content(kLivePage, "text/html; charset=utf-8");
  });
  server.Get("/timeline", [&state](const httplib::Request& request, httplib::Response& response) {
    response.set_content(state.timeline.ToJson(request.get_param_value("job")), "application/json");
  });
  state.Route("/readyz", "text/plain", [] { return "ok\n"; });
  state.Route("/status", "application/json", [&state] { return ToJson(state.source()); });
  state.Route("/metrics", "text/plain; version=0.0.4; charset=utf-8",
              [&state] { return RenderMetrics(state.source()); });

  state.address = resolved.front();
  const std::string& host = state.address.host;
  const int port = address.port == 0                         ? server.bind_to_any_port(host)
                   : server.bind_to_port(host, address.port) ? address.port
                                                             : -1;
  if (port < 0) {
    return Error(StatusCode::kUnavailable, "cannot serve HTTP on ", address.ToString(), ": ",
                 std::strerror(errno),
                 ". Stop the program that holds the port, or choose another with --http");
  }
  state.address.port = static_cast<std::uint16_t>(port);
  state.thread = std::thread([&server] { server.listen_after_bind(); });
  state.sampler = std::jthread([&state](const std::stop_token& stop) { state.SampleUntil(stop); });
  while (!server.is_running()) std::this_thread::yield();  // Until then, stop() does nothing.
  return std::unique_ptr<HttpEndpoint>(new HttpEndpoint(std::move(owner)));
}

const Address& HttpEndpoint::address() const { return state_->address; }

void HttpEndpoint::SetSource(Source source) {
  const std::lock_guard lock(state_->mutex);
  state_->source = std::move(source);
}

}  // namespace gradwire

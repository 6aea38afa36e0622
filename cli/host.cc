#include <cstring>
#include <filesystem>
#include <iostream>

#include "gradwire/base/files.h"
#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/cli/commands.h"
#include "gradwire/transport/offer.h"
#include "gradwire/transport/token.h"

namespace gradwire::cli {
namespace {

std::string ForShell(std::string_view word) {
  const auto is_plain = [](char c) {
    return std::isalnum(c, std::locale::classic()) || std::strchr("-_.:/", c) != nullptr;
  };
  if (std::ranges::all_of(word, is_plain)) return std::string(word);
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? R"('\'')" : std::string(1, c);
  return quoted + "'";
}

// It stays with the data, so that the lines that sites have pasted outlast a restart.
Status MakeSecretOnce(const std::filesystem::path& path) {
  std::error_code error;
  if (std::filesystem::exists(path, error)) return {};
  std::filesystem::create_directories(path.parent_path(), error);
  const std::string secret = Token::NewAdminSecret() + "\n";
  if (ReplaceFile(path, path.string() + ".new", std::array{AsBytes(secret)}, 0600)) return {};
  return Error(StatusCode::kUnavailable, Quote(path.string()),
               " cannot be written: ", error ? error.message() : std::strerror(errno));
}

// Without a port, it has port 0.
Result<Address> PublicAddress(const HostArguments& arguments) {
  if (arguments.address.empty()) {
    GRADWIRE_LET(listen, Address::Parse(arguments.listen));
    const bool everywhere = listen.host == "0.0.0.0" || listen.host == "::";
    return Address{everywhere ? OwnHosts().front() : listen.host, 0};
  }
  Result<Address> whole = Address::Parse(arguments.address);
  if (whole.ok()) return whole;
  Result<Address> host = Address::Parse(Cat(Trim(arguments.address), ":0"));
  return host.ok() ? host : whole.status().Within("--address");
}

}  // namespace

Status Host(const HostArguments& arguments, ServeArguments serve) {
  const std::string job(Trim(arguments.job));
  GRADWIRE_TRY(CheckName("the job's name", job, kMaxJobNameBytes));
  GRADWIRE_LET(address, PublicAddress(arguments));
  if (arguments.data_dir.empty() || arguments.data_dir.starts_with('~')) {
    return Error(StatusCode::kInvalidArgument, "--data-dir is ", Quote(arguments.data_dir),
                 ", but must be a path. Write it in full");
  }
  const std::filesystem::path folder(arguments.data_dir);
  serve.listen = arguments.listen;
  serve.http = arguments.http;
  serve.data_dir = folder / "shard";
  serve.token_file = folder / "admin.token";
  GRADWIRE_TRY(MakeSecretOnce(serve.token_file));
  GRADWIRE_LET(token, Token::Find({}, serve.token_file));
  if (!token->is_admin())
    return Error(StatusCode::kDenied, Quote(serve.token_file), " must hold an admin secret");

  return Serve(serve, [&](const Address& bound) {
    if (address.port == 0) address.port = bound.port;
    std::cout
        << "Paste one line at each site, and then start its trainer. The lines are secret.\n\n";
    for (std::uint32_t site = 1; site <= arguments.sites; ++site) {
      std::cout << "export GRADWIRE_SITE=" << site << "/" << arguments.sites
                << " GRADWIRE_SERVERS=" << ForShell(address.ToString())
                << " GRADWIRE_JOB=" << ForShell(job)
                << " GRADWIRE_TOKEN=" << token->NewWorkerToken(job, site - 1) << "\n";
    }
    std::cout << "\n`gradwire doctor` then tests a site's path. If " << address.host
              << " is not how the sites reach this machine, give --address." << '\n'
              << std::flush;
  });
}

}  // namespace gradwire::cli

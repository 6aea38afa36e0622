#include "gradwire/transport/token.h"

#include <iostream>

#include "gradwire/base/limits.h"
#include "gradwire/base/text.h"
#include "gradwire/cli/commands.h"

namespace gradwire::cli {

Status PrintToken(const std::string* job, std::optional<std::uint32_t> rank,
                  const std::string& token_file) {
  if (job == nullptr) {
    std::cout << Token::NewAdminSecret() << '\n';
    return {};
  }
  GRADWIRE_TRY(CheckName("the job's name", Trim(*job), kMaxJobNameBytes));
  GRADWIRE_LET(token, Token::Find({}, token_file));
  if (!token || !token->is_admin()) {
    return Error(StatusCode::kDenied, "a job's token is made from the shards' admin secret. Put ",
                 "that in GRADWIRE_TOKEN, or give --token-file");
  }
  std::cout << (rank ? token->NewWorkerToken(Trim(*job), *rank) : token->NewJobToken(Trim(*job)))
            << '\n';
  return {};
}

}  // namespace gradwire::cli

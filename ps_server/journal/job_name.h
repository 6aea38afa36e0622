#pragma once

#include <string>
#include <string_view>

#include "gradwire/base/hash.h"
#include "gradwire/base/text.h"

// A job's deposit is kept and stored like a job, under a name that no job can have.
namespace gradwire {

inline constexpr char kDepositMark = '\n';

inline std::string DepositOf(const std::string& job) { return job + kDepositMark; }
inline bool IsDeposit(std::string_view name) { return name.ends_with(kDepositMark); }
inline std::string_view JobOf(std::string_view name) {
  return name.substr(0, name.find(kDepositMark));
}

inline std::uint64_t RevocationKey(std::string_view job) { return Hash(AsBytes(job)); }

// For logs and errors.
inline std::string JobLabel(std::string_view name) {
  return Cat(IsDeposit(name) ? "the deposit of job " : "job ", Quote(JobOf(name)));
}

}  // namespace gradwire

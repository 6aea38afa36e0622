#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "gradwire/base/bytes.h"
#include "gradwire/base/status.h"

namespace gradwire {

// Named sequences of frames, for one run of a job. Names are made of digits, letters and dots.
class BlobStore {
 public:
  static std::unique_ptr<BlobStore> InMemory();
  static Result<std::unique_ptr<BlobStore>> InDirectory(const std::string& path);

  virtual ~BlobStore() = default;

  // Comes before the others. What other runs have left is neither seen nor touched.
  virtual Status Open(std::uint64_t run) = 0;

  // Keeps other processes from locking `client` for as long as the result lives.
  virtual Result<std::shared_ptr<void>> Lock(std::uint32_t client) = 0;

  // OK means that it is on the disk. After an error or a crash Get sees the old frames or the new.
  virtual Status Put(const std::string& name, const Frames& frames) = 0;

  // Replaces `to`. A crash soon afterwards may undo it.
  virtual Status Rename(const std::string& from, const std::string& to) = 0;

  virtual Result<bool> Has(const std::string& name) = 0;
  virtual Result<Frames> Get(const std::string& name) = 0;

  // For messages.
  [[nodiscard]] virtual std::string Where(const std::string& name) const = 0;
};

}  // namespace gradwire

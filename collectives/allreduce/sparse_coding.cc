#include "gradwire/collectives/allreduce/sparse_coding.h"

#include <algorithm>

#include "gradwire/base/text.h"
#include "gradwire/compression/codecs/parts/body.h"

namespace gradwire::collectives {
namespace {

using Word = std::uint32_t;

// The lengths of the stretches that are left out and kept in turn. None is 0.
std::vector<Word> RunsOf(const Sparse& sparse) {
  std::vector<Word> runs;
  Word next = 0;
  for (const Word index : sparse.indices) {
    if (index > next) runs.push_back(index - next);
    if (index > next || runs.empty()) runs.push_back(0);
    ++runs.back();
    next = index + 1;
  }
  if (next < sparse.size) runs.push_back(static_cast<Word>(sparse.size - next));
  return runs;
}

bool ReadPairs(BodyReader& body, std::size_t count, Sparse& sparse) {
  const ByteView pairs = body.Take(count * 2 * sizeof(Word));
  if (!body.End().ok()) return false;
  sparse.indices.resize(count);
  sparse.values.resize(count);
  std::size_t next = 0;
  for (std::size_t i = 0; i < count; ++i) {
    sparse.indices[i] = FieldAt<Word>(pairs, 2 * i);
    sparse.values[i] = FieldAt<float>(pairs, 2 * i + 1);
    if (sparse.indices[i] < next) return false;
    next = std::size_t{sparse.indices[i]} + 1;
  }
  return next <= sparse.size;
}

bool ReadRuns(BodyReader& body, std::size_t count, Sparse& sparse) {
  const ByteView values = body.Take(count * sizeof(float));
  const std::size_t run_count = body.Get<Word>();
  const Word first_is_kept = body.Get<Word>();
  const ByteView runs = body.Take(run_count * sizeof(Word));
  if (!body.End().ok() || first_is_kept > 1) return false;
  sparse.values.resize(count);
  ReadFloats(values, sparse.values);
  std::size_t start = 0;
  for (std::size_t r = 0; r < run_count; ++r) {
    const std::size_t end = start + FieldAt<Word>(runs, r);
    if (r % 2 != first_is_kept) {
      if (sparse.indices.size() + (end - start) > count) return false;
      for (; start < end; ++start) sparse.indices.push_back(static_cast<Word>(start));
    }
    start = end;
  }
  return start == sparse.size && sparse.indices.size() == count;
}

}  // namespace

Bytes Sparse::Encode(SparseCoding coding) const {
  std::vector<Word> words = {static_cast<Word>(size), static_cast<Word>(indices.size())};
  words.reserve(4 + 2 * indices.size());
  for (std::size_t i = 0; i < indices.size(); ++i) {
    if (coding == SparseCoding::kIndexPairs) words.push_back(indices[i]);
    words.push_back(std::bit_cast<Word>(values[i]));
  }
  if (coding == SparseCoding::kRunLength) {
    const std::vector<Word> runs = RunsOf(*this);
    words.push_back(static_cast<Word>(runs.size()));
    words.push_back(!indices.empty() && indices[0] == 0 ? 1 : 0);
    words.insert(words.end(), runs.begin(), runs.end());
  }
  return {AsBytes(words).begin(), AsBytes(words).end()};
}

Result<Sparse> Sparse::Decode(SparseCoding coding, ByteView bytes, std::size_t size) {
  BodyReader body(bytes);
  Sparse sparse{body.Get<Word>()};
  const std::size_t count = body.Get<Word>();
  const auto read = coding == SparseCoding::kIndexPairs ? ReadPairs : ReadRuns;
  if (sparse.size != size || !read(body, count, sparse) || !AllFinite(sparse.values)) {
    return Error(StatusCode::kCorrupt, "a sparse message is truncated or does not describe ", size,
                 " finite values");
  }
  return sparse;
}

void Sparse::AddTo(std::span<float> vector) const {
  for (std::size_t i = 0; i < indices.size(); ++i) vector[indices[i]] += values[i];
}

}  // namespace gradwire::collectives

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "gradwire/base/status.h"

namespace gradwire {
namespace wire {
struct ModelT;
}

struct TensorSpec {
  std::string name;
  std::vector<std::int64_t> shape;

  [[nodiscard]] std::uint64_t elements() const;
  bool operator==(const TensorSpec&) const = default;
};

// Whether its name and shape are within the limits.
Status CheckTensor(const TensorSpec& tensor);

// Such as "[32, 16, 3, 3]".
std::string ShapeText(std::span<const std::int64_t> shape);

// The names and shapes of a model's parameters, within the limits. They are sorted by name, so
// that the order in which a program or a file lists them does not matter.
class Model {
 public:
  static Result<Model> Create(std::vector<TensorSpec> tensors);
  static Result<Model> FromWire(const wire::ModelT& packed);
  [[nodiscard]] wire::ModelT ToWire() const;

  [[nodiscard]] const std::vector<TensorSpec>& tensors() const { return tensors_; }
  [[nodiscard]] std::uint64_t elements() const { return elements_; }

  // The position of the tensor with this name, or tensors().size().
  [[nodiscard]] std::size_t Find(std::string_view name) const;

  // Cuts an array of elements() floats into one span for each tensor.
  [[nodiscard]] std::vector<std::span<float>> Split(std::span<float> flat) const;

  // A kMismatch that names the first difference, calling the two sides as given.
  Status CheckSame(std::string_view own_side, const Model& other,
                   std::string_view other_side) const;

 private:
  Model() = default;

  std::vector<TensorSpec> tensors_;
  std::uint64_t elements_ = 0;
};

}  // namespace gradwire

#include "gradwire/compression/codecs/parts/block_format.h"

#include <cfloat>

#include "tests/compression/codecs/rig.h"

namespace gradwire::testing {
namespace {

Bytes CodesOf(const BlockFormat& format, const Floats& x, float first_absmax) {
  Floats absmax(format.Buckets(x.size()));
  Bytes codes(format.CodeBytes(x.size()));
  format.Quantize(x, absmax.data(), codes.data());
  EXPECT_EQ(absmax[0], first_absmax);
  return codes;
}

TEST(BlockFormat, GivesTheWorkedExample) {
  const Floats x = {1, -0.5, 0.25, 0, -2};
  EXPECT_EQ(CodesOf(Blockwise8Format(), x, 2), (Bytes{219, 53, 192, 127, 0}));
  EXPECT_EQ(CodesOf(Float4Format(), x, 2), (Bytes{0x5f, 0x60, 0xb0}));
  EXPECT_EQ(CodesOf(NormFloat4Format(), x, 2), (Bytes{0xc4, 0x97, 0x07}));
}

TEST(BlockFormat, StoresZerosForZeroAndSubnormalBuckets) {
  for (const BlockFormat* format : {&Blockwise8Format(), &Float4Format(), &NormFloat4Format()}) {
    EXPECT_EQ(CodesOf(*format, {0, -0.0F, 0}, 0), Bytes(format->CodeBytes(3)));
    EXPECT_EQ(CodesOf(*format, {FLT_MIN / 2, 0, -FLT_TRUE_MIN}, 0), Bytes(format->CodeBytes(3)));
  }
}

TEST(BlockFormat, HasBitsandbytesBook) {
  const std::span<const float> book = Blockwise8Format().book();
  std::uint32_t crc = ~0U;
  for (const std::uint8_t byte : AsBytes(book)) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc % 2 == 1 ? 0xedb88320 : 0);
  }
  EXPECT_EQ(~crc, 0x1b137aeb);
  EXPECT_EQ((Floats{book[0], book[127], book[255]}), (Floats{-0.99296874F, 0, 1}));
  EXPECT_FLOAT_EQ(book[128], 5.5e-7F);
}

TEST(BlockFormat, CutsExactlyAtTheMidpoints) {
  for (const BlockFormat* format : {&Blockwise8Format(), &NormFloat4Format()}) {
    const std::span<const float> book = format->book();
    for (std::size_t i = 0; i + 1 < book.size(); ++i) {
      const float middle = (book[i] + book[i + 1]) / 2;
      const Floats x = {1, std::nextafter(middle, -1.0F), middle, std::nextafter(middle, 1.0F)};
      Floats decoded(4);
      format->Dequantize(book.data(), x.data(), CodesOf(*format, x, 1), decoded);
      const float tie = book[format->bits() == 8 ? i + i % 2 : i];
      EXPECT_EQ(decoded, (Floats{1, book[i], tie, book[i + 1]})) << i;
    }
  }
  const float cut = 0.583333F;
  EXPECT_EQ(CodesOf(Float4Format(), {1, -1e-20F, -cut, std::nextafter(cut, 1.0F), -0.0F}, 1),
            (Bytes{0x38, 0xd2, 0x00}));
}

TEST(BlockFormat, KeepsItsErrorBounds) {
  const Floats x = NormalValues(100'001, 1);
  const auto check = [&](std::string_view name, std::size_t bucket, float most, double typical) {
    const Floats y = RoundTrip(name, {}, x);
    EXPECT_NEAR(RelativeError(x, y), typical, 0.001) << name;
    for (std::size_t start = 0; start < x.size(); start += bucket) {
      float absmax = 0;
      float error = 0;
      for (std::size_t i = start; i < std::min(start + bucket, x.size()); ++i) {
        absmax = std::max(absmax, std::abs(x[i]));
        error = std::max(error, std::abs(x[i] - y[i]));
      }
      ASSERT_LE(error, most * absmax) << name;
    }
  };
  check("blockwise8", 4096, 0.00704F, 0.013);
  check("float4", 64, 0.1667F, 0.122);
  check("normfloat4", 64, 0.152F, 0.092);
}

}  // namespace
}  // namespace gradwire::testing

// Trains a small CNN on Fashion-MNIST with gradwire and LibTorch.
//
//   torchrun --nproc-per-node 4 --no-python build/release/examples/train [EPOCHS [DATA_FOLDER]]
//
// Rank 0 hosts the shard, unless GRADWIRE_SERVERS and GRADWIRE_JOB name a job on running ones.

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <zlib.h>

#include <cmath>
#include <iostream>
#include <numbers>
#include <utility>

#include "gradwire/ps_worker/torch/optimizer.h"

namespace {

namespace nn = torch::nn;

torch::Tensor ReadBytes(const std::string& path, int header_bytes, at::IntArrayRef shape) {
  torch::Tensor bytes = torch::empty(shape, torch::kUInt8);
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  TORCH_CHECK(file && gzseek(file.get(), header_bytes, SEEK_SET) == header_bytes &&
                  gzread(file.get(), bytes.data_ptr(), bytes.numel()) == bytes.numel(),
              "cannot read ", path);
  return bytes;
}

std::pair<torch::Tensor, torch::Tensor> Load(const std::string& prefix, std::int64_t count) {
  const torch::Tensor images = ReadBytes(prefix + "-images-idx3-ubyte.gz", 16, {count, 1, 28, 28});
  const torch::Tensor labels = ReadBytes(prefix + "-labels-idx1-ubyte.gz", 8, {count});
  return {(images / 255 - 0.286) / 0.353, labels.to(torch::kInt64)};
}

void Train(std::int64_t epochs, const std::string& folder) {
  const auto [images, labels] = Load(folder + "/train", 60000);
  torch::manual_seed(0);
  nn::Sequential model(nn::Conv2d(nn::Conv2dOptions(1, 16, 5).stride(2).padding(2)), nn::ReLU(),
                       nn::Conv2d(nn::Conv2dOptions(16, 32, 3).stride(2).padding(1)), nn::ReLU(),
                       nn::Flatten(), nn::Linear(32 * 7 * 7, 256), nn::ReLU(), nn::Linear(256, 10));
  const torch::optim::SGD sgd(model->parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));
  gradwire::Optimizer optimizer(sgd, *model);

  const std::int64_t batch = 32;
  const std::int64_t ranks = optimizer.world_size();
  const std::int64_t batches = images.size(0) / (batch * ranks);
  torch::Tensor order;
  // By the job's steps, so that a worker that is started again takes it up where it is.
  const auto next = [&] { return static_cast<std::int64_t>(optimizer.stats().steps); };
  for (std::int64_t step = next(), shuffled = -1; step < epochs * batches; step = next()) {
    if (const std::int64_t epoch = step / batches; std::exchange(shuffled, epoch) != epoch) {
      torch::manual_seed(epoch);  // Every rank shuffles alike, and takes its own part.
      order = torch::randperm(images.size(0));
    }
    const double done = static_cast<double>(step) / static_cast<double>(epochs * batches);
    optimizer.param_groups()[0].options().set_lr(0.025 * (1 + std::cos(std::numbers::pi * done)));
    const std::int64_t first = (step % batches * ranks + optimizer.rank()) * batch;
    const torch::Tensor rows = order.narrow(0, first, batch);
    optimizer.zero_grad();
    torch::cross_entropy_loss(model->forward(images.index_select(0, rows)),
                              labels.index_select(0, rows))
        .backward();
    optimizer.step();
  }
  optimizer.close();

  if (optimizer.rank() != 0) return;
  const torch::NoGradGuard no_grad;
  const auto [test_images, test_labels] = Load(folder + "/t10k", 10000);
  const torch::Tensor correct = model->forward(test_images).argmax(1).eq(test_labels);
  std::cout << "test accuracy " << correct.sum().item<double>() / 100 << "%, compression ratio "
            << std::lround(optimizer.stats().last_compression_ratio) << "x in the last step\n";
}

}  // namespace

int main(int argc, char** argv) {
  try {
    Train(argc > 1 ? std::stoi(argv[1]) : 4,
          argc > 2 ? argv[2] : "/usr/share/datasets/fashion-mnist");
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

#include <iostream>

#include "gradwire/base/random.h"
#include "gradwire/cli/connect.h"
#include "gradwire/cli/safetensors.h"
#include "gradwire/ps_worker/session/deposit_client.h"
#include "gradwire/ps_worker/session/transfer.h"

namespace gradwire::cli {

Status Import(const FleetArguments& arguments, const std::string& path) {
  Result<ModelFile> file = ReadSafetensors(path);
  GRADWIRE_TRY(file.status().Within(Quote(path)));
  const Model& model = file->model;
  GRADWIRE_LET(options, OptionsOf(arguments));
  GRADWIRE_LET(fleet, BlockingClient::Connect(options));
  ThreadPool pool(1);
  GRADWIRE_LET(transfers, TransfersOf(fleet->rpc(), FreshSeed(), model,
                                      model.Split(file->values.span()), {}, pool));

  wire::UploadT upload;
  upload.purpose = wire::Purpose::Import;
  upload.founders = Box(wire::Founders());
  upload.job = Box(wire::JobSpecT());
  upload.job->run = upload.job->generation = Random(FreshSeed()).NextId();
  upload.job->model = Box(model.ToWire());
  GRADWIRE_LET(
      done, fleet->Run(UploadAll(transfers, upload, std::vector<std::uint64_t>(fleet->shards()))));
  if (done && file->extras.completes_model()) {
    GRADWIRE_LET(deposits, DepositClient::Connect(options));
    GRADWIRE_LET(deposited, deposits.Put(upload.job->generation, 0, {}, file->extras));
    done = deposited;
  }
  if (!done) {
    return Error(StatusCode::kUnavailable, "a shard restarted meanwhile. Delete the job if ",
                 "`gradwire status` shows it, and import again");
  }
  std::cout << "created job " << Quote(arguments.job) << " with " << model.elements()
            << " weights\n";
  return {};
}

}  // namespace gradwire::cli

// `sparsekv train`, which fits a click model to files of examples.
#pragma once

#include "sparsekv/communicator.h"
#include "tools/common/action.h"
#include "tools/common/open_store.h"
#include "tools/train/factorization_machine.h"

namespace sparsekv {

struct TrainArguments {
  DataOptions data;
  StoreArgument store;
  std::optional<Communicator::Mode> mode;
  uint32_t threads = 1;
  uint32_t geo_steps = Communicator::Options().geo_steps;
  bool factorize = true;
  uint32_t dim = 8;
  TableOptions table;
  uint64_t shrink_every = 0;
  double min_norm = 0;
  uint32_t epochs = 3;
  size_t batch = 256;
  size_t shuffle = 262144;
  uint64_t seed = 0;
  std::string load;
  std::string save;
  std::string serving_export;
  std::string dump_fields;
  uint64_t dump_interval = 1;
  RareIds rare;
  std::optional<double> min_score;
  bool json = false;
};
Status Train(const TrainArguments& arguments);

void AddTrain(CLI::App& app, Action& action);

}  // namespace sparsekv

// `sparsekv bench`, which measures the rates and latencies of a store's pulls and pushes.
#pragma once

#include "tools/common/action.h"
#include "tools/common/open_store.h"
#include "tools/common/table_options.h"

namespace sparsekv {

struct BenchArguments {
  StoreArgument store;
  uint64_t rows = 1'000'000;
  uint32_t dim = 16;
  TableOptions table;
  size_t batch = 4096;
  uint32_t threads = 1;
  double skew = 0;
  double seconds = 5;
  bool json = false;
};
// Creates a variable for the measurement, and drops it afterwards.
Status Bench(const BenchArguments& arguments);

void AddBench(CLI::App& app, Action& action);

}  // namespace sparsekv

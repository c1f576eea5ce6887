// The flags of `sparsekv train`.
#include "tools/common/flags.h"
#include "tools/train/train.h"

namespace sparsekv {

void AddTrain(CLI::App& app, Action& action) {
  const auto arguments = std::make_shared<TrainArguments>();
  DataOptions& data = arguments->data;
  CLI::App& command = *app.add_subcommand(
      "train", "Fit a click model to CSV, Criteo, libsvm, libffm or Paddle's files");
  command.add_option("FILE", data.files, "One example in ten is held out")->required()->take_all();
  command.add_option("--store", arguments->store.location,
                     "grpc://host:port,..., a data directory, or a save to start from (default: "
                     "SPARSEKV_SERVERS, or memory only)");
  AddMemory(command, arguments->store.memory_bytes);
  AddConnection(command, arguments->store);
  AddChoice<std::optional<Communicator::Mode>>(
      command, "--mode", arguments->mode,
      {{"sync", Communicator::Mode::kSync},
       {"async", Communicator::Mode::kAsync},
       {"half_async", Communicator::Mode::kHalfAsync},
       {"geo", Communicator::Mode::kGeo}},
      "How trainers work together (default: sync, if there are several)");
  command.add_option("--threads", arguments->threads, "Training threads in each trainer")
      ->check(Between(1, 256))
      ->capture_default_str();
  command.add_option("--geo-steps", arguments->geo_steps, "Steps between exchanges in geo mode")
      ->check(Between(1, 1e9))
      ->capture_default_str();
  AddChoice(command, "--format", data.format,
            {{"csv", DataFormat::kCsv},
             {"criteo", DataFormat::kCriteo},
             {"multislot", DataFormat::kMultiSlot},
             {"libsvm", DataFormat::kLibSvm},
             {"libffm", DataFormat::kLibFfm},
             {"slots", DataFormat::kSlots}},
            "Default: told from the content");
  command.add_option("--slots", data.slots,
                     "Paddle's data feed file, which names a MultiSlot file's slots");
  command
      .add_option("--columns", data.columns,
                  "Names for a CSV file's columns, such as user,item,rating")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->take_all();
  command
      .add_option("--label", data.label, "The column to predict: its name, or its number from 0")
      ->capture_default_str();
  command
      .add_option_function<double>(
          "--positive-from", [&data](double x) { data.positive_from = x; },
          "Labels this high are positive (default: labels are 0 or 1)")
      ->check(Between(-1e300, 1e300));
  command.add_option("--ignore", data.ignored, "A column to leave out; may be repeated")
      ->allow_extra_args(false)
      ->take_all();
  command
      .add_option("--numeric", data.numeric,
                  "A column of quantities, and not of categories; may be repeated")
      ->allow_extra_args(false)
      ->take_all();
  AddChoice(command, "--model", arguments->factorize, {{"lr", false}, {"fm", true}},
            "Logistic regression, or a factorization machine (the default)");
  command.add_option("--dim", arguments->dim, "Factors for each feature")
      ->check(Between(1, kMaxDim - 1))
      ->capture_default_str();
  AddTable(command, arguments->table);
  auto* shrinks = command
                      .add_option("--shrink-every", arguments->shrink_every,
                                  "Steps between shrinks (default: none)")
                      ->check(Between(1, 1e18));
  AddMinNorm(command, arguments->min_norm)->needs(shrinks);
  AddWireDType(command, arguments->store);
  command.add_option("--epochs", arguments->epochs, "0 only evaluates")
      ->check(Between(0, 1e6))
      ->capture_default_str();
  command.add_option("--batch", arguments->batch, "Examples in a step")
      ->check(Between(1, 1 << 20))
      ->capture_default_str();
  command
      .add_option("--shuffle", arguments->shuffle,
                  "Examples in the shuffle buffer; 0 keeps the files' order")
      ->check(Between(0, 1 << 26))
      ->capture_default_str();
  command.add_option("--seed", arguments->seed, "For the first weights and the shuffle")
      ->capture_default_str();
  command.add_option("--load", arguments->load, "Load this save before training");
  command.add_option("--save", arguments->save, "Save to this directory afterwards");
  auto* serving = command.add_option("--export", arguments->serving_export,
                                     "Save the weights alone here afterwards");
  AddMinScore(command, arguments->min_score)->needs(serving);
  auto* dump = command.add_option(
      "--dump-fields", arguments->dump_fields,
      "Afterwards, write each example's id, label and prediction to this CSV file");
  command.add_option("--dump-interval", arguments->dump_interval, "Only for one id in this many")
      ->check(Between(1, 1e18))
      ->needs(dump);
  command
      .add_option("--id-column", data.id_column, "Gives those ids (default: the example's number)")
      ->needs(dump);
  auto* rare = command
                   .add_option("--rare-below", arguments->rare.threshold,
                               "Examples with an id shown less often weigh more")
                   ->check(Between(0, 1e18));
  command
      .add_option("--rare-ratio", arguments->rare.ratio,
                  "An id never shown gives the weight ln(e + this)")
      ->check(Between(0, 1e18))
      ->needs(rare)
      ->capture_default_str();
  command
      .add_option("--rare-column", data.watched_column, "Whose ids count (default: any column's)")
      ->needs(rare);
  command.add_flag("--json", arguments->json, "Print the result as JSON");
  command.callback([&action, arguments] {
    arguments->rare.watched_only = !arguments->data.watched_column.empty();
    action = [arguments] { return Train(*arguments); };
  });
}

}  // namespace sparsekv

// Variables of rows, addressed by 64-bit keys, in this process or on servers.
//
// Every call is thread-safe, and uses its arguments only until it returns. Bad input is an error
// that changes nothing. A read changes nothing, and sees each row whole, but is not a snapshot. A
// write is all or nothing on each server. A create, drop, configure or load happens on all servers
// or on none.
#pragma once

#include <future>

#include "sparsekv/operations.h"

namespace sparsekv {

class Store;
struct KnownSchema;

// A handle to a sparse variable. It holds only the name, so it still works after a load replaces
// the variable. The store must outlive it.
class SparseVariable {
 public:
  SparseVariable(Store& store, std::string name) : store_(&store), name_(std::move(name)) {}

  // Copies the weights of keys[i] to rows[i * dim, (i + 1) * dim). Keys may repeat.
  absl::Status Pull(std::span<const Key> keys, std::span<float> rows,
                    Missing missing = Missing::kInit) const;
  // These create the rows that are missing. See WriteKind.
  absl::Status Push(std::span<const Key> keys, std::span<const float> gradients,
                    std::optional<double> lr = std::nullopt) const;
  absl::Status Add(std::span<const Key> keys, std::span<const float> deltas) const;
  absl::Status Assign(std::span<const Key> keys, std::span<const float> rows) const;

  absl::Status Erase(std::span<const Key> keys) const;
  absl::Status Contains(std::span<const Key> keys, std::span<uint8_t> found) const;
  absl::Status Prefetch(std::span<const Key> keys) const;
  absl::StatusOr<uint64_t> Shrink(const ShrinkOptions& options = {}) const;
  // Gives `visit` every row's weights, in batches, until it returns an error. See Store::Scan.
  absl::Status Scan(
      const std::function<absl::Status(std::span<const Key>, std::span<const float>)>& visit) const;

  absl::StatusOr<uint64_t> Size() const;
  const std::string& name() const { return name_; }

 private:
  Store* store_;
  std::string name_;
};

// An array that is pulled and pushed whole. If a load changes its shape, the handle's calls fail.
class DenseVariable {
 public:
  absl::Status Pull(std::span<float> value) const;
  absl::Status Push(std::span<const float> gradient, std::optional<double> lr = std::nullopt) const;
  absl::Status Add(std::span<const float> delta) const;
  absl::Status Assign(std::span<const float> value) const;

  const std::string& name() const { return name_; }
  const Shape& shape() const { return shape_; }

 private:
  friend class Store;
  DenseVariable(Store& store, std::string name, Shape shape)
      : store_(&store), name_(std::move(name)), shape_(std::move(shape)) {}
  absl::Status Write(WriteKind kind, std::span<const float> values, std::optional<double> lr) const;

  Store* store_;
  std::string name_;
  Shape shape_;
};

class Store {
 public:
  using PendingSave = std::future<absl::StatusOr<SaveResult>>;

  // Closes the store. An error goes to the log callback.
  virtual ~Store() = default;

  // A name is any UTF-8 text without control characters. Creating a variable again with the same
  // spec returns it unchanged.
  absl::StatusOr<SparseVariable> CreateSparse(std::string_view name, const VariableSpec& spec);
  absl::StatusOr<DenseVariable> CreateDense(std::string_view name, const Shape& shape,
                                            std::span<const float> value,
                                            const Optimizer& optimizer);
  absl::StatusOr<SparseVariable> Sparse(std::string_view name);
  absl::StatusOr<DenseVariable> Dense(std::string_view name);

  absl::StatusOr<VariableSpec> Spec(std::string_view name);
  // The number of rows, in memory or on disk.
  absl::StatusOr<uint64_t> Size(std::string_view name);

  // A save is atomic, shows one instant of the whole store, and does not stop training. On a
  // client, `directory` is a path on the servers. Save keeps the directory's other variables;
  // SaveAll replaces them. A save with no rows is refused if it would replace one that has some.
  absl::StatusOr<SaveResult> Save(std::string_view name, const std::string& directory,
                                  const SaveOptions& options = {});
  absl::StatusOr<SaveResult> SaveAll(const std::string& directory, const SaveOptions& options = {});
  // Creates or replaces variables. A load that fails replaces none. LoadAll returns the attachment.
  absl::Status Load(std::string_view name, const std::string& directory,
                    const LoadOptions& options = {});
  absl::StatusOr<std::optional<std::string>> LoadAll(const std::string& directory,
                                                     const LoadOptions& options = {});
  // Deletes a save's files, and then its directory if nothing else is in it.
  virtual absl::Status DeleteSave(const std::string& directory) = 0;
  // Lets every client go on after a server has lost rows, which then read as untrained. LoadAll
  // does that too. A store in this process has no such state.
  virtual absl::Status AcceptLoss() { return absl::OkStatus(); }
  // Of a read-only store of a save, or a client of followers: the save that reads now see. If the
  // id is the same before and after a read, the read saw that save.
  virtual absl::StatusOr<ShownSave> Shown(bool /*with_attachment*/) { return ShownSave(); }

  // The general forms, on which the calls above and the variable handles are built.

  // `first_rows` may be null. It is applied together with the creation, and not at all if the
  // variable already exists.
  virtual absl::Status Create(std::string_view name, const VariableSpec& spec,
                              const WriteOp* first_rows) = 0;
  virtual absl::Status Drop(std::string_view name) = 0;
  // Changes a variable's spec. If the optimizer keeps its type, it keeps its state and step count.
  // If the columns change, every row is rewritten, and writes to the variable wait for that.
  virtual absl::Status Configure(std::string_view name, const SpecChanges& changes) = 0;
  // Advances a sparse variable's clock, and then drops the keys that have expired, while writes
  // continue. Returns the number of rows dropped. After an error, repeating the call with the same
  // `now` finishes the work.
  virtual absl::StatusOr<uint64_t> Shrink(std::string_view name, const ShrinkOptions& options) = 0;
  // Statistics of the named variable, or of all variables.
  virtual absl::StatusOr<StoreStats> Stats(std::optional<std::string_view> name) = 0;
  absl::StatusOr<StoreStats> Stats() { return Stats(std::nullopt); }

  // Each reads or writes several variables in one round trip. After an error, a read's outputs are
  // unspecified.
  virtual absl::Status Read(std::span<const ReadOp> ops) = 0;
  virtual absl::Status Write(std::span<const WriteOp> ops) = 0;
  // Starts to bring rows in from disk, and returns. A store that is busy may ignore it.
  virtual absl::Status Prefetch(std::string_view name, std::span<const Key> keys) = 0;
  // Returns the next few megabytes of rows, which may be none. Call it until cursor.done. Each key
  // that is present throughout appears once, in an order that all stores share. Writes may go on
  // meanwhile.
  virtual absl::StatusOr<ScanBatch> Scan(std::string_view name,
                                         std::span<const std::string> columns,
                                         ScanCursor& cursor) = 0;

  // Starts to save one variable, or all. Returns once the instant that the save shows is fixed.
  // The future's destructor and Close both wait for the save to finish.
  virtual absl::StatusOr<PendingSave> StartSave(std::optional<std::string_view> name,
                                                const std::string& directory,
                                                const SaveOptions& options) = 0;
  // Load if there is a name, and otherwise LoadAll.
  virtual absl::StatusOr<std::optional<std::string>> LoadSave(std::optional<std::string_view> name,
                                                              const std::string& directory,
                                                              const LoadOptions& options) = 0;

  // Waits for the calls in progress. Later ones fail.
  virtual absl::Status Close() = 0;

  // For the library's own use: a variable's spec and columns, against which a call is checked. A
  // client keeps them in a cache, which it empties when a server reports a newer catalog.
  enum class Lookup : uint8_t {
    kCacheOnly,   // Never waits. Returns even an old entry, or null if there is none.
    kCacheFirst,  // Asks the servers if the cache has no entry.
    kFresh,       // Always asks the servers, and updates the cache.
  };
  virtual absl::StatusOr<std::shared_ptr<const KnownSchema>> FindSchema(std::string_view name,
                                                                        Lookup lookup) = 0;

  // For the library's own use: a Write that the caller may repeat after any error, since each
  // server skips it if it has applied this or a later sequence number of the writer. A Communicator
  // holds and merges writes, and so does not support it.
  struct WriteId {
    uint64_t writer;  // Random, and not 0.
    uint64_t sequence;
  };
  virtual absl::Status WriteOnce(WriteId /*id*/, std::span<const WriteOp> /*ops*/) {
    return absl::UnimplementedError("this store cannot repeat a write");
  }
};

// The key for a piece of text: XXH3-64 of its bytes.
Key HashText(std::string_view text);

}  // namespace sparsekv

#include "table/chunk_queue.h"

#include "base/hash.h"
#include "base/logging.h"

namespace sparsekv {
namespace {

Status WriterGaveUp() { return Aborted("the rows are no longer wanted"); }

Bytes ContentsOf(const Records& rows) {
  return {reinterpret_cast<const std::byte*>(&rows[0]), rows.bytes()};
}

// A failure is only logged, since the store removes leftover files when it next opens.
void RemoveChunkFile(const Files& files, const Path& path) {
  LogIfError(files.RemoveTree(path), "cannot remove a save's scratch file");
}

}  // namespace

ChunkQueue::~ChunkQueue() {
  for (const ChunkFile& file : in_files_) RemoveChunkFile(files_, file.path);
}

StatusOr<bool> ChunkQueue::Offer(Chunk& chunk, std::chrono::milliseconds patience) {
  MutexLock lock(mutex_);
  offered_ = &chunk;
  changed_.notify_all();
  changed_.wait_for(lock, patience, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return offered_ == nullptr || given_up_;
  });
  const bool taken = std::exchange(offered_, nullptr) == nullptr;
  if (given_up_) return WriterGaveUp();
  return taken;
}

Status ChunkQueue::LeaveInFile(const Chunk& chunk) {
  const Path path = directory_ / ("chunk-" + Hex(RandomId()));
  const Bytes contents = ContentsOf(chunk.rows);
  const uint64_t checksum = HashBytes(contents);
  const auto write = [&]() -> Status {
    ASSIGN_OR_RETURN(const auto file, files_.Create(path));
    return file->Append(contents);
  };
  if (const Status written = write(); !written.ok()) {
    RemoveChunkFile(files_, path);
    return written;
  }
  const MutexLock lock(mutex_);
  in_files_.push_back(
      {path, chunk.source_index, chunk.rows.record_bytes(), chunk.rows.size(), checksum});
  changed_.notify_all();
  return given_up_ ? WriterGaveUp() : OkStatus();
}

void ChunkQueue::EndCollecting() {
  const MutexLock lock(mutex_);
  collecting_ = false;
  changed_.notify_all();
}

StatusOr<bool> ChunkQueue::Take(Chunk& chunk) {
  MutexLock lock(mutex_);
  changed_.wait(lock, [&]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return offered_ != nullptr || !in_files_.empty() || !collecting_;
  });
  if (offered_ != nullptr) {
    std::swap(chunk, *std::exchange(offered_, nullptr));
    changed_.notify_all();
    return true;
  }
  if (in_files_.empty()) return false;
  const ChunkFile file = std::move(in_files_.front());
  in_files_.pop_front();
  lock.unlock();
  const Status read = ReadBack(file, chunk);
  RemoveChunkFile(files_, file.path);
  RETURN_IF_ERROR(read);
  return true;
}

Status ChunkQueue::ReadBack(const ChunkFile& file, Chunk& chunk) const {
  chunk.source_index = file.source_index;
  chunk.rows.Reset(file.record_bytes);
  chunk.rows.Resize(file.records);
  ASSIGN_OR_RETURN(const auto input, files_.Open(file.path));
  RETURN_IF_ERROR(
      input->Read(0, {reinterpret_cast<std::byte*>(&chunk.rows[0]), chunk.rows.bytes()}));
  if (HashBytes(ContentsOf(chunk.rows)) == file.checksum) return OkStatus();
  return DataLoss("{} is damaged: its checksum does not match", file.path.native());
}

void ChunkQueue::GiveUp() {
  const MutexLock lock(mutex_);
  given_up_ = true;
  changed_.notify_all();
}

}  // namespace sparsekv

#include "formats/text/output.h"

#include <fcntl.h>
#include <unistd.h>
#include <zlib.h>

#include "base/hash.h"
#include "base/interrupt.h"
#include "formats/text/fields.h"

namespace sparsekv {
namespace {

constexpr size_t kCachedBytes = 32 * kMiB;

// Adds `more` to `done`. Every kCachedBytes, drops the file from the page cache, so that a large
// file does not fill it.
void Advance(int descriptor, uint64_t& done, size_t more) {
  if ((done + more) / kCachedBytes != done / kCachedBytes) DropFromPageCache(descriptor);
  done += more;
}

Status CannotWrite(std::string_view what) {
  const std::string message =
      fmt::format("cannot write {}: {}", what, std::generic_category().message(errno));
  return errno == ENOSPC || errno == EDQUOT ? ResourceExhausted("{}", message)
                                            : IoError("{}", message);
}

}  // namespace

Status Spool::Failure() const { return CannotWrite("a scratch file in " + scratch_.native()); }

Status Spool::Append(Bytes bytes) {
  if (bytes.empty()) return OkStatus();
  if (!file_) {
    const Path path = scratch_ / Hex(RandomId());
    file_.reset(std::fopen(path.c_str(), "w+bxe"));
    if (!file_ || unlink(path.c_str()) != 0) return Failure();
  }
  Advance(fileno(file_.get()), size_, bytes.size());
  return std::fwrite(bytes.data(), bytes.size(), 1, file_.get()) == 1 ? OkStatus() : Failure();
}

Status Spool::Replay(size_t piece_bytes, absl::FunctionRef<Status(Bytes)> visit) {
  if (!file_) return OkStatus();
  if (std::fseek(file_.get(), 0, SEEK_SET) != 0) return Failure();
  const Buffer<std::byte> buffer(std::min(piece_bytes, size_));
  for (uint64_t done = 0; done != size_;) {
    RETURN_IF_ERROR(CheckInterrupt());
    const size_t count = std::min(size_ - done, buffer.size());
    if (std::fread(buffer.data(), count, 1, file_.get()) != 1)
      return IoError("cannot read a scratch file in {}", scratch_.native());
    RETURN_IF_ERROR(visit(buffer.span().first(count)));
    // Drop only the pages already read, to keep those that the kernel has read ahead.
    if ((done + count) / kCachedBytes != done / kCachedBytes)
      posix_fadvise(fileno(file_.get()), 0, static_cast<off_t>(done), POSIX_FADV_DONTNEED);
    done += count;
  }
  return OkStatus();
}

bool IsStream(const std::string& path) {
  std::error_code ignored;
  return path == "-" || path == "/dev/stdout" || path.starts_with("/dev/fd/") ||
         is_other(std::filesystem::status(path, ignored));
}

StatusOr<std::unique_ptr<Output>> Output::Open(const std::string& path) {
  auto output = std::make_unique<Output>();
  output->path_ = path == "-" ? "standard output" : path;
  std::error_code ignored;
  const auto kind = std::filesystem::status(path, ignored);
  int descriptor = -1;
  if (path == "-") {
    descriptor = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0);
  } else if (IsStream(path) || is_directory(kind)) {
    descriptor = open(path.c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  } else {
    // Replace a symbolic link's target, and not the link.
    if (exists(kind)) output->path_ = std::filesystem::canonical(path, ignored);
    output->draft_ =
        Path(output->path_).replace_filename(fmt::format(".sparsekv-{}.tmp", Hex(RandomId())));
    descriptor = open(output->draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                      exists(kind) ? static_cast<mode_t>(kind.permissions()) : 0666);
  }
  if (descriptor < 0) return output->Failure();
  output->descriptor_ = descriptor;
  // Use gzip's fastest level, since weights hardly compress better at slower ones. "T" means no
  // compression.
  output->file_ = gzdopen(descriptor, LowerCase(path).ends_with(".gz") ? "wb1" : "wbT");
  if (output->file_ != nullptr) return output;
  close(descriptor);
  return output->Failure();
}

Output::~Output() {
  if (file_ != nullptr) gzclose(file_);
  if (!draft_.empty()) unlink(draft_.c_str());
}

Status Output::Failure() const { return CannotWrite(path_); }

Status Output::Write(std::string_view bytes) {
  if (!draft_.empty()) Advance(descriptor_, written_, bytes.size());
  return bytes.empty() || gzfwrite(bytes.data(), bytes.size(), 1, file_) == 1 ? OkStatus()
                                                                              : Failure();
}

Status Output::Write(Spool& spool) {
  return spool.Replay(kMiB, [&](Bytes bytes) { return Write(AsText(bytes)); });
}

Status Output::Finish() {
  if (gzclose(std::exchange(file_, nullptr)) != Z_OK) return Failure();
  if (draft_.empty()) return OkStatus();
  RETURN_IF_ERROR(Files().Sync(draft_));
  if (std::rename(draft_.c_str(), path_.c_str()) != 0) return Failure();
  draft_.clear();
  return OkStatus();
}

}  // namespace sparsekv

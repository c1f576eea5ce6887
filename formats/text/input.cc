#include "formats/text/input.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include "base/hash.h"
#include "base/interrupt.h"

namespace sparsekv {
namespace {

constexpr size_t kReadBytes = 128 * kKiB;

}  // namespace

void Input::Closer::operator()(gzFile_s* file) const { gzclose(file); }

StatusOr<Input> Input::Open(const std::string& path) {
  RETURN_IF_ERROR(CheckLocalPath(path));
  Input input;
  input.name_ = path == "-" ? "standard input" : path;
  const int descriptor = path == "-" ? fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                                     : open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor < 0)
    return IoError("cannot read {}: {}", input.name_, std::generic_category().message(errno));
  struct stat status{};
  input.regular_ = path != "-" && fstat(descriptor, &status) == 0 && S_ISREG(status.st_mode);
  input.file_.reset(gzdopen(descriptor, "rb"));
  if (!input.file_) {
    close(descriptor);
    return ResourceExhausted("no memory to read {}", input.name_);
  }
  gzbuffer(input.file_.get(), kReadBytes / 2);
  return input;
}

StatusOr<std::string_view> Input::Peek(size_t count) {
  while (buffer_.size() - next_ < count && !at_end_) {
    RETURN_IF_ERROR(CheckInterrupt());
    buffer_.erase(0, std::exchange(next_, 0));
    const size_t kept = buffer_.size();
    buffer_.resize(kept + kReadBytes);
    const int got = gzread(file_.get(), &buffer_[kept], kReadBytes);
    buffer_.resize(kept + std::max(got, 0));
    int code = Z_OK;
    const std::string_view why = gzerror(file_.get(), &code);
    // zlib's message starts with its own name for the file, which is cut off here.
    if (code != Z_OK)
      return IoError(
          "cannot read {}: {}{}", name_,
          code == Z_ERRNO ? "" : "its gzip data is damaged: ", why.substr(why.find(' ') + 1));
    at_end_ = buffer_.size() < kept + kReadBytes;
    bytes_read_ = std::max<int64_t>(gzoffset(file_.get()), 0);
  }
  return std::string_view(buffer_).substr(next_, count);
}

StatusOr<std::string_view> Input::Take(size_t count) {
  ASSIGN_OR_RETURN(const std::string_view bytes, Peek(count));
  Skip(bytes.size());
  return bytes;
}

bool Input::plain() const { return gzdirect(file_.get()) != 0; }

StatusOr<std::unique_ptr<InputFile>> OpenForSeeking(Input input, const Path& scratch) {
  const Files files;
  if (input.regular() && input.plain()) return files.Open(input.name());
  const Path path = scratch / Hex(RandomId());
  ASSIGN_OR_RETURN(const auto copy, files.Create(path));
  for (;;) {
    ASSIGN_OR_RETURN(const std::string_view bytes, input.Take(kReadBytes));
    if (bytes.empty()) break;
    RETURN_IF_ERROR(copy->Append(AsBytes(bytes)));
  }
  ASSIGN_OR_RETURN(auto file, files.Open(path));
  RETURN_IF_ERROR(files.Remove(path));
  return file;
}

}  // namespace sparsekv

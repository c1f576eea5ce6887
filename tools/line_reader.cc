#include "tools/line_reader.h"

#include <algorithm>
#include <cerrno>
#include <system_error>

namespace sparsekv {
namespace {

constexpr size_t kReadBytes = 1 << 16;

Status CannotRead(const std::string& path) {
  return IoError("cannot read {}: {}", path, std::generic_category().message(errno));
}

}  // namespace

StatusOr<LineReader> LineReader::Open(const std::string& path) {
  LineReader reader;
  reader.path_ = path;
  reader.file_.reset(std::fopen(path.c_str(), "rbe"));
  if (!reader.file_) return CannotRead(path);
  RETURN_IF_ERROR(reader.Refill());
  if (reader.text_.starts_with("\xff\xfe") || reader.text_.starts_with("\xfe\xff")) {
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (reinterpret_cast<intptr_t>(converter) == -1) return CannotRead(path);
    reader.from_utf16_.reset(converter);
    reader.raw_ = std::exchange(reader.text_, {});
    RETURN_IF_ERROR(reader.Decode());
  }
  if (reader.text_.starts_with("\xef\xbb\xbf")) reader.next_ = 3;
  if (reader.text_.starts_with("\x1f\x8b"))
    return InvalidArgument("{} is compressed; unpack it first", path);
  if (reader.text_.find('\0') != std::string::npos) {
    return InvalidArgument(
        "{} is not text, or is UTF-16 without a byte-order mark; save it as UTF-8", path);
  }
  return reader;
}

Status LineReader::Refill() {
  text_.erase(0, std::exchange(next_, 0));
  std::string& target = from_utf16_ ? raw_ : text_;
  const size_t kept = target.size();
  target.resize(kept + kReadBytes);
  const size_t count = std::fread(&target[kept], 1, kReadBytes, file_.get());
  if (std::ferror(file_.get()) != 0) return CannotRead(path_);
  target.resize(kept + count);
  bytes_read_ += count;
  at_end_ = count < kReadBytes;
  return from_utf16_ ? Decode() : OkStatus();
}

Status LineReader::Decode() {
  const size_t kept = text_.size();
  text_.resize(kept + 2 * raw_.size());
  char* in = raw_.data();
  char* out = &text_[kept];
  size_t in_left = raw_.size();
  size_t out_left = text_.size() - kept;
  const bool stopped =
      iconv(from_utf16_.get(), &in, &in_left, &out, &out_left) == static_cast<size_t>(-1);
  // EINVAL means that a character goes on in the next read.
  if (stopped && (errno != EINVAL || at_end_)) {
    return InvalidArgument("{} has broken UTF-16 at byte {}", path_, bytes_read_ - in_left);
  }
  text_.resize(text_.size() - out_left);
  raw_.erase(0, raw_.size() - in_left);
  return OkStatus();
}

StatusOr<bool> LineReader::Next(std::string_view& line) {
  for (;;) {
    const std::string_view rest = std::string_view(text_).substr(next_);
    const size_t length =
        std::ranges::find_if(rest, [](char c) { return c == '\n' || c == '\r'; }) - rest.begin();
    if (length > kMaxLineBytes) {
      return InvalidArgument("{}, line {}: it is longer than {} bytes", path_, line_number_ + 1,
                             kMaxLineBytes);
    }
    // One byte past the ending shows whether a CR is half of a CRLF.
    if (length + 1 >= rest.size() && !at_end_) {
      RETURN_IF_ERROR(Refill());
      continue;
    }
    if (rest.empty()) return false;
    line = rest.substr(0, length);
    next_ += std::min(rest.size(), length + (rest.substr(length).starts_with("\r\n") ? 2 : 1));
    ++line_number_;
    return true;
  }
}

}  // namespace sparsekv

#include "formats/text/line_reader.h"

#include <algorithm>
#include <cerrno>

namespace sparsekv {
namespace {

constexpr size_t kReadBytes = 1 << 16;

// Searches a small window at a time. Otherwise, in a file whose lines end in CR, each search for LF
// would run through the whole buffer.
size_t FirstLineLength(std::string_view text) {
  constexpr size_t kWindow = 512;
  for (size_t first = 0; first < text.size(); first += kWindow) {
    const std::string_view window = text.substr(first, kWindow);
    const size_t feed = window.find('\n');
    const size_t end = std::min(feed, window.substr(0, feed).find('\r'));
    if (end != std::string_view::npos) return first + end;
  }
  return text.size();
}

}  // namespace

StatusOr<LineReader> LineReader::Open(const std::string& path) {
  ASSIGN_OR_RETURN(Input input, Input::Open(path));
  return Open(std::move(input));
}

StatusOr<LineReader> LineReader::Open(Input input) {
  LineReader reader(std::move(input));
  const std::string path = reader.path();
  RETURN_IF_ERROR(reader.Refill());
  if (reader.text_.starts_with("\xff\xfe") || reader.text_.starts_with("\xfe\xff")) {
    iconv_t converter = iconv_open("UTF-8", "UTF-16");
    if (reinterpret_cast<intptr_t>(converter) == -1)
      return IoError("cannot read {}: this system cannot convert UTF-16", path);
    reader.from_utf16_.reset(converter);
    reader.raw_ = std::exchange(reader.text_, {});
    RETURN_IF_ERROR(reader.Decode());
  }
  if (reader.text_.starts_with("\xef\xbb\xbf")) reader.next_ = 3;

  if (reader.text_.find('\0') != std::string::npos) {
    return InvalidArgument(
        "{} is not text, or is UTF-16 without a byte-order mark; save it as UTF-8", path);
  }
  return reader;
}

Status LineReader::Refill() {
  text_.erase(0, std::exchange(next_, 0));
  ASSIGN_OR_RETURN(const std::string_view bytes, input_.Take(kReadBytes));
  (from_utf16_ ? raw_ : text_) += bytes;
  at_end_ = bytes.size() < kReadBytes;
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
  // EINVAL means that the input ends inside a character, whose rest will come with the next read.
  if (stopped && (errno != EINVAL || at_end_)) {
    return InvalidArgument("{} has broken UTF-16 after line {}", path(),
                           line_number_ + previewed_.size() + std::count(&text_[next_], out, '\n'));
  }
  text_.resize(text_.size() - out_left);
  raw_.erase(0, raw_.size() - in_left);
  return OkStatus();
}

StatusOr<std::vector<std::string>> LineReader::Preview(size_t count) {
  for (size_t bytes = 0; previewed_.size() < count && bytes < 3 * kMaxLineBytes;) {
    std::string_view line;
    ASSIGN_OR_RETURN(const bool more, ReadLine(line));
    if (!more) break;
    bytes += previewed_.emplace_back(line).size();
  }
  return std::vector(previewed_.begin(), previewed_.end());
}

StatusOr<bool> LineReader::Next(std::string_view& line) {
  if (previewed_.empty()) {
    ASSIGN_OR_RETURN(const bool more, ReadLine(line));
    if (!more) return false;
  } else {
    line = line_ = std::move(previewed_.front());
    previewed_.pop_front();
  }
  ++line_number_;
  return true;
}

StatusOr<bool> LineReader::ReadLine(std::string_view& line) {
  for (;;) {
    const std::string_view rest = std::string_view(text_).substr(next_);
    const size_t length = FirstLineLength(rest);
    if (length > kMaxLineBytes) {
      return InvalidArgument("{}, line {}: it is longer than {} bytes", path(),
                             line_number_ + previewed_.size() + 1, kMaxLineBytes);
    }
    // One byte past the ending shows whether a CR is half of a CRLF.
    if (length + 1 >= rest.size() && !at_end_) {
      RETURN_IF_ERROR(Refill());
      continue;
    }
    if (rest.empty()) return false;
    line = rest.substr(0, length);
    next_ += std::min(rest.size(), length + (rest.substr(length).starts_with("\r\n") ? 2 : 1));
    return true;
  }
}

}  // namespace sparsekv

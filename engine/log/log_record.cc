#include "engine/log/log_record.h"

#include <bit>

#include "base/hash.h"

namespace sparsekv {
namespace {

// Every field is padded to whole words, which keeps the arrays aligned.
constexpr size_t kWord = sizeof(uint64_t);
constexpr uint64_t kZeroWord = 0;

size_t PaddingAfter(size_t bytes) { return -bytes % kWord; }

void PutWord(uint64_t word, std::string& out) { out += AsText(BytesOf(word)); }

void PutText(std::string_view text, std::string& out) {
  PutWord(text.size(), out);
  out.append(text).append(PaddingAfter(text.size()), '\0');
}

// Reads the fields of a body in order. After a read past the end, it returns only zeros and empty
// spans, and overrun() is true.
class BodyReader {
 public:
  explicit BodyReader(Bytes body) : rest_(body) {}

  Bytes Take(uint64_t count, size_t size = 1) {
    overrun_ = overrun_ || count > rest_.size() / kWord * kWord / size;
    if (overrun_) return {};
    const Bytes taken = rest_.first(count * size);
    rest_ = rest_.subspan(taken.size() + PaddingAfter(taken.size()));
    return taken;
  }
  uint64_t Word() {
    const Bytes word = Take(kWord);
    return word.empty() ? 0 : LoadUnaligned<uint64_t>(word.data());
  }
  std::string_view Text() { return AsText(Take(Word())); }

  bool overrun() const { return overrun_; }
  bool at_end() const { return rest_.empty(); }

 private:
  Bytes rest_;
  bool overrun_ = false;
};

}  // namespace

EncodedRecord::EncodedRecord(const Origin& origin, std::string_view catalog_change,
                             std::span<const WriteOp> ops) {
  PutWord(origin.writer, head_);
  PutWord(origin.sequence, head_);
  PutWord(origin.servers, head_);
  PutText(catalog_change, head_);
  PutWord(ops.size(), head_);
  pieces_.emplace_back();
  for (const WriteOp& op : ops) {
    PutWord(static_cast<uint64_t>(op.kind), head_);
    PutText(op.variable, head_);
    PutWord(std::bit_cast<uint64_t>(op.lr.value_or(-1)), head_);
    PutWord(op.keys.size(), head_);
    PutWord(op.columns.size(), head_);
    pieces_.push_back(std::as_bytes(op.keys));
    for (const ColumnIn& column : op.columns) {
      PutText(column.name, head_);
      PutWord(column.bytes.size(), head_);
      pieces_.push_back(column.bytes);
      pieces_.push_back(BytesOf(kZeroWord).first(PaddingAfter(column.bytes.size())));
    }
  }
  pieces_[0] = AsBytes(head_);
  std::erase_if(pieces_, [](Bytes piece) { return piece.empty(); });

  Checksum checksum;
  for (const Bytes piece : pieces_) {
    checksum.Add(piece);
    bytes_ += piece.size();
  }
  checksum_ = checksum.value();
}

std::string EncodedRecord::Join() const {
  std::string body;
  body.reserve(bytes_);
  for (const Bytes piece : pieces_) body += AsText(piece);
  return body;
}

StatusOr<LogRecord> DecodeRecord(Bytes body, uint64_t version) {
  BodyReader reader(body);
  LogRecord record{.version = version};
  record.origin.writer = reader.Word();
  record.origin.sequence = reader.Word();
  if (version > 1) record.origin.servers = reader.Word();
  record.catalog_change = reader.Text();
  std::vector<uint64_t> sizes;
  for (uint64_t ops = reader.Word(); ops > 0 && !reader.overrun(); --ops) {
    WriteOp& op = record.ops.emplace_back();
    op.kind = static_cast<WriteKind>(reader.Word());
    op.variable = reader.Text();
    if (const auto lr = std::bit_cast<double>(reader.Word()); lr >= 0) op.lr = lr;
    sizes.push_back(reader.Word());
    for (uint64_t columns = reader.Word(); columns > 0 && !reader.overrun(); --columns) {
      op.columns.push_back({reader.Text(), {}});
      sizes.push_back(reader.Word());
    }
  }
  auto size = sizes.begin();
  for (WriteOp& op : record.ops) {
    op.keys = SpanOf<Key>(reader.Take(*size++, sizeof(Key)));
    for (ColumnIn& column : op.columns) column.bytes = reader.Take(*size++);
  }
  if (reader.overrun() || !reader.at_end())
    return DataLoss("a record's length does not match its fields");
  return record;
}

}  // namespace sparsekv

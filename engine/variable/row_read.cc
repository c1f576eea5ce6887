#include "engine/variable/row_read.h"

#include <algorithm>

#include "engine/variable/bulk_rows.h"

namespace sparsekv {
namespace {

using Kind = ColumnSource::Kind;

// Columns that need converting pass through a buffer, this many keys at a time.
constexpr size_t kKeysPerPass = 8192;

// Like Table::Read, with the patch applied on top of the table.
Status ReadThrough(const Patch& patch, Table& table, std::span<const Key> keys,
                   std::span<const Extract> extracts, std::vector<uint32_t>& unknown) {
  std::vector<uint32_t> not_held;
  std::vector<uint32_t> not_erased;
  RETURN_IF_ERROR(table.Read(keys, extracts, not_held));
  RETURN_IF_ERROR(patch.erased->Read(keys, {}, not_erased));
  RETURN_IF_ERROR(patch.changed->Read(keys, extracts, unknown));
  std::vector<bool> still_in_table(keys.size());
  for (const uint32_t position : not_erased) still_in_table[position] = true;
  for (const uint32_t position : not_held) still_in_table[position] = false;
  std::erase_if(unknown, [&](uint32_t position) { return still_in_table[position]; });
  return OkStatus();
}

// Carries out one ReadOp, in one or more passes over slices of its keys.
class RowRead {
 public:
  RowRead(const Variable& variable, const ReadOp& op, std::span<const ColumnPlace> places,
          const Patch* patch)
      : variable_(variable),
        layout_(variable.accessor.layout()),
        op_(op),
        places_(places),
        patch_(patch) {}

  Status Run() {
    if (op_.notes != nullptr && op_.notes->will_push && patch_ == nullptr) {
      op_.notes->places = Buffer<uint32_t>(op_.keys.size());
      found_at_ = op_.notes->places.data();
    }
    const bool direct = std::ranges::all_of(places_, [&](ColumnPlace place) {
      return layout_.sources[place.index].kind == Kind::kBytes;
    });
    const size_t keys_per_pass = direct ? op_.keys.size() : kKeysPerPass;
    for (size_t first = 0; first < op_.keys.size(); first += keys_per_pass)
      RETURN_IF_ERROR(Pass(first, std::min(keys_per_pass, op_.keys.size() - first)));
    return OkStatus();
  }

 private:
  std::byte* Out(size_t column, size_t position) const {
    return op_.columns[column].bytes.data() + position * places_[column].bytes;
  }

  Status Pass(size_t first, size_t count) {
    const VariableSpec& spec = variable_.accessor.spec();
    std::vector<Extract> extracts;
    std::vector<Buffer<std::byte>> buffers(places_.size());
    for (size_t i = 0; i < places_.size(); ++i) {
      const auto [kind, offset] = layout_.sources[places_[i].index];
      Extract extract{sizeof(Row) + offset, places_[i].bytes, Out(i, first)};
      if (kind != Kind::kBytes) {
        extract = kind == Kind::kNarrow
                      ? Extract{extract.offset, StoredBytes(spec.dtype, spec.dim), nullptr}
                      : Extract{0, sizeof(Row) + layout_.weights, nullptr};
        buffers[i] = Buffer<std::byte>(count * extract.bytes);
        extract.out = buffers[i].data();
        std::memset(extract.out, 0, buffers[i].size());
      }
      extracts.push_back(extract);
    }
    const std::span<const Key> keys = op_.keys.subspan(first, count);
    std::vector<uint32_t> unknown;
    uint32_t* const found_at = found_at_ == nullptr ? nullptr : found_at_ + first;
    RETURN_IF_ERROR(patch_ != nullptr
                        ? ReadThrough(*patch_, *variable_.table, keys, extracts, unknown)
                        : variable_.table->Read(keys, extracts, unknown, found_at));
    clock_ = variable_.clock;
    for (size_t i = 0; i < places_.size(); ++i) Derive(i, extracts[i], first, count);
    FillUnknown(first, unknown);
    if (op_.found.empty()) return OkStatus();
    std::ranges::fill(op_.found.subspan(first, count), 1);
    for (const uint32_t position : unknown) op_.found[first + position] = 0;
    return OkStatus();
  }

  // Converts the stored bytes that Pass buffered into the caller's column.
  void Derive(size_t column, const Extract& stored, size_t first, size_t count) const {
    const Accessor& accessor = variable_.accessor;
    const Kind kind = layout_.sources[places_[column].index].kind;
    if (kind == Kind::kBytes) return;
    if (kind == Kind::kNarrow) {
      return WidenRows(accessor.spec().dtype, stored.out, accessor.spec().dim,
                       {reinterpret_cast<float*>(Out(column, first)), count * accessor.spec().dim});
    }
    for (size_t i = 0; i < count; ++i) {
      const auto& row = *reinterpret_cast<const Row*>(stored.out + i * stored.bytes);
      accessor.Read(places_[column].index, clock_, row.row_kind(), row.payload(),
                    Out(column, first + i));
    }
  }

  void FillUnknown(size_t first, std::span<const uint32_t> unknown) const {
    if (places_.empty() || unknown.empty()) return;
    const Accessor& accessor = variable_.accessor;
    std::vector<std::byte> payload(layout_.payload_bytes);
    for (const uint32_t position : unknown) {
      const RowKind row_kind =
          op_.missing == Missing::kInit
              ? accessor.Start(op_.keys[first + position], clock_, payload.data())
              : RowKind::kAbsent;
      for (size_t i = 0; i < places_.size(); ++i) {
        if (row_kind == RowKind::kAbsent) {
          std::memset(Out(i, first + position), 0, places_[i].bytes);
        } else {
          accessor.Read(places_[i].index, clock_, row_kind, payload.data(),
                        Out(i, first + position));
        }
      }
    }
  }

  const Variable& variable_;
  const Layout& layout_;
  const ReadOp& op_;
  const std::span<const ColumnPlace> places_;
  const Patch* const patch_;
  uint32_t* found_at_ = nullptr;  // Gets the keys' Places, if a plan wants them.
  int64_t clock_ = 0;
};

}  // namespace

Status ReadRows(const Variable& variable, const ReadOp& op, RequestSize& size, const Patch* patch) {
  ASSIGN_OR_RETURN(const auto places, CheckRead(op, variable.schema(), size));
  return InVariable(RowRead(variable, op, places, patch).Run(), variable.name);
}

StatusOr<ScanBatch> ScanRows(const Variable& variable, std::span<const std::string> columns,
                             ScanCursor& cursor) {
  std::vector<ColumnPlace> places;
  for (const std::string& name : columns) {
    const StatusOr<ColumnPlace> place = FindColumn(variable.accessor.columns(), name);
    RETURN_IF_ERROR(InVariable(place.status(), variable.name));
    if (std::count(columns.begin(), columns.end(), name) > 1) {
      return InVariable(InvalidArgument("{} is given twice", name), variable.name);
    }
    places.push_back(*place);
  }

  ASSIGN_OR_RETURN(const Records rows, NextRows(*variable.table, cursor));
  const int64_t clock = variable.clock;
  ScanBatch batch;
  std::vector<const Row*> chosen;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (cursor.waiting_keys ? rows[i].row_kind() != RowKind::kWaiting : !rows[i].visible())
      continue;
    chosen.push_back(&rows[i]);
    batch.keys.push_back(Key{rows[i].key});
  }
  for (const ColumnPlace& place : places) {
    std::byte* out = batch.columns.emplace_back(chosen.size() * place.bytes).data();
    for (const Row* row : chosen) {
      variable.accessor.Read(place.index, clock, row->row_kind(), row->payload(), out);
      out += place.bytes;
    }
  }
  return batch;
}

}  // namespace sparsekv

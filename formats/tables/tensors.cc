#include "formats/tables/tensors.h"

#include <absl/cleanup/cleanup.h>
#include <fmt/ranges.h>
#include <iconv.h>

#include <algorithm>

#include "accessor/dense.h"
#include "accessor/precision.h"

namespace sparsekv {
namespace {

constexpr size_t kRunBytes = 4 * kMiB;

bool IsText(Element element) { return element >= Element::kBytes; }

size_t SizeOf(const Tensor& tensor) {
  const Element element = tensor.element;
  if (IsText(element)) return tensor.text_bytes;
  if (element == Element::kF16 || element == Element::kBF16) return 2;
  return element == Element::kF64 || element == Element::kI64 ? 8 : 4;
}

// Reads the rows [first, first + count) in row-major order, whichever order the file has.
StatusOr<Buffer<std::byte>> ReadRun(const Tensor& tensor, size_t width, uint64_t first,
                                    size_t count) {
  const size_t size = SizeOf(tensor);
  Buffer<std::byte> run(count * width * size);
  if (!tensor.column_major) {
    RETURN_IF_ERROR(tensor.file->Read(tensor.offset + first * width * size, run.span()));
    return run;
  }
  const Buffer<std::byte> column(count * size);
  for (size_t j = 0; j < width; ++j) {
    RETURN_IF_ERROR(
        tensor.file->Read(tensor.offset + (j * tensor.rows() + first) * size, column.span()));
    for (size_t i = 0; i < count; ++i)
      std::memcpy(&run[(i * width + j) * size], &column[i * size], size);
  }
  return run;
}

void ToFloats(Element element, const std::byte* run, std::span<float> out) {
  if (element == Element::kF64) {
    for (size_t i = 0; i < out.size(); ++i)
      out[i] = static_cast<float>(LoadUnaligned<double>(run + i * 8));
    return;
  }
  Widen(element == Element::kF16    ? DType::kFloat16
        : element == Element::kBF16 ? DType::kBFloat16
                                    : DType::kFloat32,
        run, out);
}

Key KeyAt(Element element, const std::byte* run, size_t i) {
  if (element == Element::kI64) return LoadUnaligned<Key>(run + i * 8);
  return element == Element::kU32 ? LoadUnaligned<uint32_t>(run + i * 4)
                                  : int64_t{LoadUnaligned<int32_t>(run + i * 4)};
}

// Appends the keys of `count` texts of NumPy's. `first` is the index of the first, for messages.
Status ParseTexts(const Tensor& tensor, const std::byte* run, uint64_t first, size_t count,
                  KeyKind kind, std::vector<Key>& keys) {
  iconv_t converter = iconv_open("UTF-8", "UTF-32LE");
  if (reinterpret_cast<intptr_t>(converter) == -1)
    return IoError("cannot read {}: this system cannot convert UTF-32", tensor.name);
  const absl::Cleanup close = [&] { iconv_close(converter); };
  for (size_t i = 0; i < count; ++i) {
    std::string stored(AsText({run + i * tensor.text_bytes, tensor.text_bytes}));
    std::string text = stored;
    char* in = stored.data();
    char* out = text.data();
    size_t in_left = tensor.element == Element::kUtf32 ? stored.size() : 0;
    size_t out_left = in_left;
    const bool converted = iconv(converter, &in, &in_left, &out, &out_left) == 0;
    text.resize(text.size() - out_left);
    text.resize(text.find_last_not_of('\0') + 1);
    const StatusOr<Key> key =
        converted ? ParseKey(text, kind) : InvalidArgument("the key is not Unicode");
    if (!key.ok())
      return WithContext(key.status(), fmt::format("{}, index {}", tensor.name, first + i));
    keys.push_back(*key);
  }
  return OkStatus();
}

class TensorReader final : public TableReader {
 public:
  TensorReader(std::optional<Tensor> keys, std::vector<Tensor> columns, FileContents contents,
               KeyKind key_kind)
      : keys_(std::move(keys)), columns_(std::move(columns)), key_kind_(key_kind) {
    contents_ = std::move(contents);
  }

  Status Read(FileRows& rows) override {
    size_t row_bytes = 2 * sizeof(Key) + (keys_ ? keys_->text_bytes : 0);
    for (const Column& column : contents_.columns) row_bytes += column.row_bytes();
    const size_t count =
        std::min(columns_[0].rows() - next_, std::max<size_t>(kRunBytes / row_bytes, 1));
    if (count == 0) return OkStatus();
    Buffer<std::byte> keys;
    if (keys_) {
      ASSIGN_OR_RETURN(keys, ReadRun(*keys_, 1, next_, count));
    }
    const bool texts = contents_.keys == FileKeys::kTexts;
    if (texts) RETURN_IF_ERROR(ParseTexts(*keys_, keys.data(), next_, count, key_kind_, rows.keys));
    for (size_t i = 0; i < count; ++i) {
      if (!texts) rows.keys.push_back(keys_ ? KeyAt(keys_->element, keys.data(), i) : next_ + i);
      rows.places.push_back(next_ + i);
    }
    for (size_t i = 0; i < columns_.size(); ++i) {
      const size_t width = contents_.columns[i].width;
      ASSIGN_OR_RETURN(const Buffer<std::byte> run, ReadRun(columns_[i], width, next_, count));
      rows.columns[i].resize(count * width * sizeof(float));
      ToFloats(columns_[i].element, run.data(),
               {reinterpret_cast<float*>(rows.columns[i].data()), count * width});
    }
    next_ += count;
    return OkStatus();
  }

  std::string Where(uint64_t place) const override {
    return fmt::format("{}, index {}", columns_[0].name, place);
  }
  double share_read() const override {
    return static_cast<double>(next_) /
           static_cast<double>(std::max<uint64_t>(columns_[0].rows(), 1));
  }

 private:
  const std::optional<Tensor> keys_;
  const std::vector<Tensor> columns_;
  const KeyKind key_kind_;
  uint64_t next_ = 0;
};

}  // namespace

bool IsFloat(Element element) { return element <= Element::kF64; }

uint64_t Tensor::width() const {
  return shape.empty() ? 1 : ElementCount({shape.begin() + 1, shape.end()});
}

StatusOr<uint64_t> Tensor::End() const {
  const uint64_t row_bytes = width() * SizeOf(*this);
  if (offset <= file->size() && (row_bytes == 0 || rows() <= (file->size() - offset) / row_bytes))
    return offset + rows() * row_bytes;
  return InvalidArgument("{}: the file is too short for the shape ({})", name,
                         fmt::join(shape, ", "));
}

ReaderOr ReadTensors(std::optional<Tensor> keys, std::vector<Tensor> columns, FileContents contents,
                     KeyKind key_kind) {
  Tensor& weights = columns[0];
  if (weights.column_major && weights.shape.size() > 2)
    return InvalidArgument("{}: it has more than two axes in Fortran order; save it in C order",
                           weights.name);
  if (contents.columns.empty()) {
    const Shape shape = weights.shape;
    // An array that no sparse variable could hold must be dense. It is read as rows of one value.
    const bool dense = !keys && !weights.column_major &&
                       (shape.size() > 2 || shape.empty() || weights.width() > kMaxDim) &&
                       ElementCount(shape) <= kMaxDenseElements;
    if (dense) weights.shape = {ElementCount(shape)};
    RETURN_IF_ERROR(WithContext(CheckWidth(weights.width()), weights.name));
    contents.columns = FileContents::OfWeights(weights.width()).columns;
    if (!keys) contents.shape = shape;
    contents.dense = dense;
  }
  for (size_t i = 0; i < columns.size(); ++i) {
    const Tensor& column = columns[i];
    RETURN_IF_ERROR(column.End().status());
    if (!IsFloat(column.element))
      return InvalidArgument("{}: weights must be floating-point", column.name);
    if (column.shape.size() > 2 || column.rows() != weights.rows() ||
        column.width() != contents.columns[i].width) {
      return InvalidArgument("{} has the shape ({}), and needs ({}, {})", column.name,
                             fmt::join(column.shape, ", "), weights.rows(),
                             contents.columns[i].width);
    }
  }
  if (keys) {
    RETURN_IF_ERROR(keys->End().status());
    if (IsFloat(keys->element))
      return InvalidArgument("{}: keys must be integers or texts", keys->name);
    if (keys->rows() != weights.rows() || keys->width() != 1) {
      return InvalidArgument("{} has the shape ({}), and {} has {} rows", keys->name,
                             fmt::join(keys->shape, ", "), weights.name, weights.rows());
    }
  }
  contents.keys = !keys                   ? FileKeys::kNone
                  : IsText(keys->element) ? FileKeys::kTexts
                                          : FileKeys::kIntegers;
  return std::make_unique<TensorReader>(std::move(keys), std::move(columns), std::move(contents),
                                        key_kind);
}

ReaderOr ReadChosenArrays(const std::string& path, std::string_view format,
                          std::span<const ArrayInfo> arrays, const FileOptions& options,
                          absl::FunctionRef<StatusOr<Tensor>(size_t index)> open) {
  const StatusOr<KeyChoice> choice = ChooseArrays(arrays, options);
  RETURN_IF_ERROR(WithContext(choice.status(), path));
  std::optional<Tensor> keys;
  if (choice->key) {
    ASSIGN_OR_RETURN(keys, open(*choice->key));
  }
  ASSIGN_OR_RETURN(Tensor weights, open(choice->weights[0]));
  return ReadTensors(std::move(keys), {std::move(weights)},
                     {.description = fmt::format("{}, {}", format, choice->description)},
                     options.key_kind());
}

}  // namespace sparsekv

// Reads a table from a safetensors file, and writes one as the tensors "keys" and "weights".
#include <nlohmann/json.hpp>

#include "engine/save/safetensors_header.h"
#include "formats/tables/tensors.h"

namespace sparsekv {
namespace {

constexpr size_t kMaxHeaderBytes = 16 * kMiB;

// Fills in `tensor` from its entry in the header. Call it inside CatchBadJson, since a malformed
// entry throws.
Status Describe(const Json& entry, Tensor& tensor) {
  const std::map<std::string, Element> elements{{"F16", Element::kF16}, {"BF16", Element::kBF16},
                                                {"F32", Element::kF32}, {"F64", Element::kF64},
                                                {"I32", Element::kI32}, {"U32", Element::kU32},
                                                {"I64", Element::kI64}, {"U64", Element::kI64}};
  const std::string type = entry.at("dtype");
  if (!elements.contains(type))
    return InvalidArgument("{} has the type {}, which is not supported", tensor.name,
                           Excerpt(type));
  tensor.element = elements.at(type);
  tensor.shape = entry.at("shape").get<Shape>();
  const auto [begin, end] = entry.at("data_offsets").get<std::array<uint64_t, 2>>();
  const uint64_t base = tensor.offset;
  tensor.offset += std::min(begin, tensor.file->size());
  ASSIGN_OR_RETURN(const uint64_t actual_end, tensor.End());
  return actual_end - base == end
             ? OkStatus()
             : InvalidArgument("{}: its offsets do not fit its shape", tensor.name);
}

class SafetensorsWriter final : public TensorWriter {
 public:
  SafetensorsWriter(std::unique_ptr<Output> output, uint32_t dim, const Path& scratch)
      : TensorWriter(dim, scratch), output_(std::move(output)) {}

  Status Finish() override {
    const MatrixInfo weights{kWeights, "F32", dim_, dim_ * sizeof(float)};
    RETURN_IF_ERROR(
        output_->Write(EncodeSafetensorsHeader(DescribeTensors(rows(), {&weights, 1}))));
    RETURN_IF_ERROR(output_->Write(keys_));
    RETURN_IF_ERROR(output_->Write(weights_));
    return output_->Finish();
  }

 private:
  const std::unique_ptr<Output> output_;
};

}  // namespace

ReaderOr ReadSafetensors(Input input, const FileOptions& options) {
  const std::string name = input.name();
  ASSIGN_OR_RETURN(std::string_view start, input.Peek(sizeof(uint64_t)));
  if (start.size() == sizeof(uint64_t)) {
    const uint64_t length = std::min(LoadUnaligned<uint64_t>(start.data()), kMaxHeaderBytes);
    ASSIGN_OR_RETURN(start, input.Peek(sizeof(uint64_t) + length));
  }
  Json header;
  const StatusOr<size_t> data_offset = DecodeSafetensorsHeader(start, kMaxHeaderBytes, header);
  if (!data_offset.ok()) return InvalidArgument("{}: {}", name, MessageOf(data_offset.status()));
  header.erase("__metadata__");
  std::vector<ArrayInfo> arrays;
  const Status listed = CatchBadJson([&] {
    for (const auto& [tensor, entry] : header.get_ref<const Json::object_t&>()) {
      const std::string type = entry.at("dtype");
      arrays.push_back({tensor, entry.at("shape").get<Shape>(), type.find('F') <= 1});
    }
    return OkStatus();
  });
  RETURN_IF_ERROR(WithContext(listed, name));
  ASSIGN_OR_RETURN(const std::shared_ptr<const InputFile> file,
                   OpenForSeeking(std::move(input), options.scratch));
  return ReadChosenArrays(name, "safetensors", arrays, options, [&](size_t i) -> StatusOr<Tensor> {
    Tensor tensor{fmt::format("{}, {}", name, Excerpt(arrays[i].name)), file, *data_offset};
    Status described;
    const Status parsed = CatchBadJson([&] {
      described = Describe(header.at(arrays[i].name), tensor);
      return OkStatus();
    });
    RETURN_IF_ERROR(WithContext(parsed, name));
    RETURN_IF_ERROR(described);
    return tensor;
  });
}

WriterOr WriteSafetensors(const std::string& path, uint32_t dim, const FileOptions& options) {
  ASSIGN_OR_RETURN(auto output, Output::Open(path));
  return std::make_unique<SafetensorsWriter>(std::move(output), dim, options.scratch);
}

}  // namespace sparsekv

// Reads NumPy's .npz, a zip archive with one .npy file for each array.
#include <zip.h>

#include "base/hash.h"
#include "base/interrupt.h"
#include "formats/tables/key_choice.h"
#include "formats/tables/tensors.h"

namespace sparsekv {
namespace {

constexpr int64_t kMaxArrays = 65536;

using Archive = std::unique_ptr<zip_t, decltype(&zip_discard)>;

StatusOr<Archive> OpenArchive(const std::string& path) {
  int code = 0;
  Archive archive(zip_open(path.c_str(), ZIP_RDONLY, &code), zip_discard);
  if (archive) return archive;
  zip_error_t error;
  zip_error_init_with_code(&error, code);
  const Status status =
      InvalidArgument("{} is not a complete zip archive: {}", path, zip_error_strerror(&error));
  zip_error_fini(&error);
  return status;
}

// One array of the archive.
struct Member {
  uint64_t index;
  Tensor tensor;               // It has no file until it is unpacked.
  Status usable = OkStatus();  // An array that we cannot read is an error only if it is chosen.
};

// Passes the member's bytes to `take`, a piece at a time, until that returns false. libzip compares
// the checksum when it reaches the end.
Status ReadMember(zip_t* archive, const Member& member, size_t piece_bytes,
                  absl::FunctionRef<StatusOr<bool>(std::string_view)> take) {
  const std::unique_ptr<zip_file_t, decltype(&zip_fclose)> file(
      zip_fopen_index(archive, member.index, 0), zip_fclose);
  if (!file) return InvalidArgument("{}: {}", member.tensor.name, zip_strerror(archive));
  for (std::string piece(piece_bytes, '\0');;) {
    RETURN_IF_ERROR(CheckInterrupt());
    const int64_t got = zip_fread(file.get(), piece.data(), piece.size());
    if (got < 0)
      return InvalidArgument("{}: {}", member.tensor.name, zip_file_strerror(file.get()));
    ASSIGN_OR_RETURN(const bool more, take(std::string_view(piece).substr(0, got)));
    if (!more || got == 0) return OkStatus();
  }
}

StatusOr<Tensor> Unpack(zip_t* archive, const Member& member, const Path& scratch) {
  RETURN_IF_ERROR(member.usable);
  const Files files;
  const Path path = scratch / Hex(RandomId());
  ASSIGN_OR_RETURN(const auto copy, files.Create(path));
  Tensor tensor = member.tensor;
  const Status copied = ReadMember(archive, member, kMiB, [&](auto piece) -> StatusOr<bool> {
    RETURN_IF_ERROR(copy->Append(AsBytes(piece)));
    return true;
  });
  ASSIGN_OR_RETURN(tensor.file, files.Open(path));
  RETURN_IF_ERROR(files.Remove(path));
  RETURN_IF_ERROR(copied);
  return tensor;
}

Status NotNpz(const std::string& path, std::string_view member) {
  if (member.ends_with("data.pkl")) return NeedsPython(path, "a file of torch.save's");
  if (member.ends_with(".xml") || member.ends_with(".rels") || member == "mimetype")
    return InvalidArgument("{} looks like a spreadsheet; save it as CSV", path);
  return InvalidArgument("{} is a zip archive, and not NumPy's; unpack it first", path);
}

}  // namespace

ReaderOr ReadNpz(const Input& input, const FileOptions& options) {
  const std::string& path = input.name();
  if (!input.regular() || !input.plain())
    return InvalidArgument("{}: a zip archive cannot come through a pipe or gzip", path);
  ASSIGN_OR_RETURN(const Archive archive, OpenArchive(path));
  const int64_t count = zip_get_num_entries(archive.get(), 0);
  if (count > kMaxArrays) return InvalidArgument("{} has more than {} arrays", path, kMaxArrays);
  std::vector<Member> members;
  std::vector<ArrayInfo> arrays;
  for (int64_t i = 0; i < count; ++i) {
    const char* stored_name = zip_get_name(archive.get(), i, 0);
    std::string_view name = stored_name != nullptr ? stored_name : "";
    if (!name.ends_with(".npy")) return NotNpz(path, name);
    name.remove_suffix(4);
    Member member{static_cast<uint64_t>(i), {fmt::format("{}, {}", path, Excerpt(name))}};
    RETURN_IF_ERROR(ReadMember(archive.get(), member, kMaxNpyHeaderBytes, [&](auto start) {
      member.usable = ParseNpyHeader(start, member.tensor);
      return false;
    }));
    // Of the arrays that we cannot read, a vector may be the keys, and a matrix the weights.
    const Tensor& tensor = member.tensor;
    arrays.push_back({std::string(name), tensor.shape,
                      member.usable.ok() ? IsFloat(tensor.element) : tensor.shape.size() == 2});
    members.push_back(std::move(member));
  }
  return ReadChosenArrays(path, "npz", arrays, options, [&](size_t i) {
    return Unpack(archive.get(), members[i], options.scratch);
  });
}

}  // namespace sparsekv

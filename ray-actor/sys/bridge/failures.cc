// Replaces two more of Ray's functions, in the way that overrides.cc explains.
#include "failures.h"

#include <algorithm>
#include <cctype>

#include "overrides.h"
#include "unpublished.h"

namespace {

thread_local std::map<size_t, std::string> arguments_taken_out;

std::string record_of(int error_type, const std::shared_ptr<ray::Buffer> &data) {
  std::string record = std::string("\xc1rs1!") + static_cast<char>(error_type);
  if (data) record.append(reinterpret_cast<const char *>(data->Data()), data->Size());
  return record;
}

}  // namespace

const std::map<size_t, std::string> &failed_arguments() { return arguments_taken_out; }

namespace ray {

// Ray calls this on the thread that then runs the call.
OpaqueStatus core::CoreWorker::GetAndPinArgsForExecutor(const TaskSpecification &task, Objects *arguments,
                                                        std::vector<rpc::ObjectReference> *references,
                                                        std::vector<ObjectID> *borrowed) {
  using Original = OpaqueStatus(CoreWorker *, const TaskSpecification &, Objects *, void *, void *);
  static auto *original = in_ray<Original>(GET_ARGUMENTS);
  OpaqueStatus status = original(this, task, arguments, references, borrowed);

  arguments_taken_out.clear();
  Objects values;
  for (size_t position = 0; position < arguments->size(); position++) {
    auto &argument = (*arguments)[position];
    rpc::ErrorType type;
    if (argument && argument->IsException(&type)) {
      arguments_taken_out[position] = record_of(type, argument->GetData());
    } else {
      values.push_back(std::move(argument));
    }
  }
  *arguments = std::move(values);
  return status;
}

namespace internal {

struct NativeObjectStore {
  void CheckException(const std::string &metadata, const std::shared_ptr<Buffer> &data);
};

// An error's metadata is the number of its type, and a value's is a word.
void NativeObjectStore::CheckException(const std::string &metadata, const std::shared_ptr<Buffer> &data) {
  auto is_digit = [](unsigned char letter) { return std::isdigit(letter); };
  if (!metadata.empty() && std::all_of(metadata.begin(), metadata.end(), is_digit)) {
    throw FailedObject{record_of(std::stoi(metadata), data)};
  }
}

}  // namespace internal
}  // namespace ray

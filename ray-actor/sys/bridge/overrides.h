// Some of Ray's own functions, replaced to do what its C++ API has no option for.
#pragma once

#include <dlfcn.h>

#include <string>
#include <string_view>

constexpr auto GET_ARGUMENTS =
    "_ZN3ray4core10CoreWorker24GetAndPinArgsForExecutorERKNS_17TaskSpecificationEPSt6vectorISt10shared_ptrINS_"
    "9RayObjectEESaIS8_EEPS5_INS_3rpc15ObjectReferenceESaISD_EEPS5_INS_8ObjectIDESaISH_EE";

// Ray's own function of this mangled name.
template <typename Function>
Function *in_ray(const std::string &symbol) {
  return reinterpret_cast<Function *>(dlsym(RTLD_NEXT, symbol.c_str()));
}

// Throws unless Ray's library really calls the replacements. Without them, a driver or an actor
// could reach a node that has no C++ worker, and that node's raylet would abort. And an
// error could pass for a value.
void check_overrides();

// While this lives, the next task or placement group that Ray specifies on this thread also gets
// these protobuf fields.
class ExtraFields {
 public:
  explicit ExtraFields(std::string_view encoded);
  ~ExtraFields();
};

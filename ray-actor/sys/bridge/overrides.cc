// The bridge comes before Ray's library in the loader's search, so the library's own calls to these
// functions arrive here. Each makes one change, and then calls the original.
#include "overrides.h"

#include <link.h>

#include <stdexcept>
#include <string>
#include <utility>

namespace {

constexpr auto INITIALIZE = "_ZN3ray4core17CoreWorkerProcess10InitializeERKNS0_17CoreWorkerOptionsE";
constexpr auto COMPUTE_RESOURCES = "_ZN3ray17TaskSpecification16ComputeResourcesEv";
constexpr auto CONSTRUCT_BUNDLES = "_ZN3ray27PlacementGroupSpecification16ConstructBundlesEv";
constexpr auto CHECK_EXCEPTION = "_ZN3ray8internal17NativeObjectStore14CheckExceptionERKSsRKSt10shared_ptrINS_6BufferEE";

// Protobuf's only exported parser takes an `absl::Cord`, whose name holds abseil's version.
constexpr const char *ABSEIL_VERSIONS[] = {"20230802", "20240722"};

thread_local std::string_view extra_fields;

struct Protobuf {
  // All zeros is an empty one.
  struct Cord {
    void *words[2] = {};
  };
  void (*assign)(Cord *, std::string_view);
  bool (*merge)(void *message, const Cord *);

  static const Protobuf &get() {
    static const Protobuf found = [] {
      for (std::string version : ABSEIL_VERSIONS) {
        auto cord = "N4absl12lts_" + version + "4Cord";
        Protobuf candidate{
            in_ray<void(Cord *, std::string_view)>("_Z" + cord + "aSESt17basic_string_viewIcSt11char_traitsIcEE"),
            in_ray<bool(void *, const Cord *)>("_ZN6google8protobuf11MessageLite13MergeFromCordERK" + cord + "E")};
        if (candidate.assign && candidate.merge) return candidate;
      }
      throw std::runtime_error("its protobuf is of an unknown version");
    }();
    return found;
  }
};

void add_extra_fields(void *message) {
  if (extra_fields.empty()) return;
  const Protobuf &protobuf = Protobuf::get();
  Protobuf::Cord cord;
  protobuf.assign(&cord, std::exchange(extra_fields, {}));
  bool is_merged = protobuf.merge(message, &cord);
  // Frees the copy. The destructor is not exported.
  protobuf.assign(&cord, "");
  if (!is_merged) throw std::runtime_error("this Ray does not understand our choice of nodes");
}

link_map *library_of(const void *address) {
  Dl_info info;
  void *library = nullptr;
  dladdr1(address, &info, &library, RTLD_DL_LINKMAP);
  return static_cast<link_map *>(library);
}

// Whether the loader has bound Ray's own calls of `symbol` to this library.
bool is_overridden(const char *symbol) {
  link_map *ray = library_of(in_ray<void>(symbol));
  if (!ray) return false;
  ElfW(Addr) tags[DT_NUM] = {};
  for (const ElfW(Dyn) *entry = ray->l_ld; entry->d_tag != DT_NULL; entry++) {
    if (entry->d_tag < DT_NUM) tags[entry->d_tag] = entry->d_un.d_ptr;
  }
  auto *calls = reinterpret_cast<const ElfW(Rela) *>(tags[DT_JMPREL]);
  auto *symbols = reinterpret_cast<const ElfW(Sym) *>(tags[DT_SYMTAB]);
  auto *names = reinterpret_cast<const char *>(tags[DT_STRTAB]);
  for (auto *call = calls; call < calls + tags[DT_PLTRELSZ] / sizeof *calls; call++) {
    if (std::string_view(names + symbols[ELF64_R_SYM(call->r_info)].st_name) != symbol) continue;
    void *target = *reinterpret_cast<void **>(ray->l_addr + call->r_offset);
    return library_of(target) == library_of(ABSEIL_VERSIONS);
  }
  return false;
}

}  // namespace

void check_overrides() {
  Protobuf::get();
  for (const char *symbol : {INITIALIZE, COMPUTE_RESOURCES, CONSTRUCT_BUNDLES, GET_ARGUMENTS, CHECK_EXCEPTION}) {
    if (!is_overridden(symbol)) throw std::runtime_error(std::string("it does not let us replace ") + symbol);
  }
}

ExtraFields::ExtraFields(std::string_view encoded) { extra_fields = encoded; }
ExtraFields::~ExtraFields() { extra_fields = {}; }

// Only the first members of these classes are declared.
namespace ray {

struct TaskSpecification {
  void *message;
  void ComputeResources();
};

void TaskSpecification::ComputeResources() {
  static auto *original = in_ray<void(TaskSpecification *)>(COMPUTE_RESOURCES);
  add_extra_fields(message);
  original(this);
}

struct PlacementGroupSpecification {
  void *message;
  void ConstructBundles();
};

void PlacementGroupSpecification::ConstructBundles() {
  static auto *original = in_ray<void(PlacementGroupSpecification *)>(CONSTRUCT_BUNDLES);
  add_extra_fields(message);
  original(this);
}

namespace core {

struct CoreWorkerOptions {
  enum { WORKER, DRIVER } worker_type;
  mutable enum { PYTHON, JAVA, CPP } language;
};

struct CoreWorkerProcess {
  static void Initialize(const CoreWorkerOptions &options);
};

// A raylet aborts when a driver registers in a language that it has no workers for. It always has
// Python's, and a driver's language does not limit what it can call.
void CoreWorkerProcess::Initialize(const CoreWorkerOptions &options) {
  static auto *original = in_ray<void(const CoreWorkerOptions &)>(INITIALIZE);
  if (options.language != options.CPP) throw std::runtime_error("its worker's options have an unknown layout");
  if (options.worker_type == options.DRIVER) options.language = options.PYTHON;
  original(options);
}

}  // namespace core
}  // namespace ray

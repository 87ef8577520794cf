// torch_npu is made for torch's CPU build, which PyPI lacks. In the CUDA build, both allocators would
// claim the same names of settings, and abort. Preloaded, this gives each a list of its own.
#include <string>
#include <unordered_set>

namespace c10::CachingAllocator {

struct AcceleratorAllocatorConfig {
    static std::unordered_set<std::string> &getMutableKeys();
};

std::unordered_set<std::string> &AcceleratorAllocatorConfig::getMutableKeys() {
    return *new std::unordered_set<std::string>;
}

}  // namespace c10::CachingAllocator

// Reads an object where it lies in the store, and prints each tensor's hash and mapping.
// The argument is a handle, such as `ray-ascend store put` prints. YR_DS_WORKER_HOST and
// YR_DS_WORKER_PORT name the worker.

#include <fstream>
#include <iostream>
#include <ray_ascend.hpp>

static uint64_t fnv1a(const ray_ascend::Tensor& tensor) {
  auto first = static_cast<const unsigned char*>(tensor.data());
  uint64_t hash = 0xcbf29ce484222325;
  for (auto byte = first, end = first + tensor.bytes(); byte != end; ++byte) {
    hash = (hash ^ *byte) * 0x100000001b3;
  }
  return hash;
}

// The file that the kernel has mapped at this address.
static std::string mapping_of(const void* pointer) {
  std::ifstream maps("/proc/self/maps");
  uintptr_t address = reinterpret_cast<uintptr_t>(pointer), start, end;
  char dash;
  for (std::string rest; getline(maps >> std::hex >> start >> dash >> end, rest);) {
    size_t path = rest.find('/');
    if (start <= address && address < end && path != rest.npos) return rest.substr(path);
  }
  return "private memory";
}

int main(int argc, char** argv) try {
  if (argc != 2) {
    std::cerr << "usage: read_object HANDLE\n";
    return 2;
  }
  auto client = ray_ascend::Client::connect();
  for (const auto& [name, tensor] : client.get(argv[1])) {
    std::cout << name << ": " << tensor.bytes() << " bytes, hash " << fnv1a(tensor) << ", in "
              << mapping_of(tensor.data()) << "\n";
  }
} catch (const ray_ascend::Error& error) {
  std::cerr << "error: " << error.what() << "\n";
  return 1;
}

// Devices and tensors, through the C++ header.

#include "expect.h"

using namespace ray_ascend;
using Floats = std::vector<float>;

// DLPack's structs, as a library that we exchange with would declare them.
struct DLTensor {
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};
struct DLManagedTensor {
  DLTensor tensor;
  void* context;
  void (*deleter)(DLManagedTensor*);
};
struct DLManagedTensorVersioned {
  uint32_t major, minor;
  void* context;
  void (*deleter)(DLManagedTensorVersioned*);
  uint64_t flags;
  DLTensor tensor;
};

static void devices_are_described() {
  EXPECT(device_count() == 8 && find_device(3) == 3);
  EXPECT(std::string(describe_device(3).chip_name) == "Ascend910B3");
  Tensor::zeros(3, RAY_ASCEND_UINT8, {4096});
  auto info = describe_device(3);
  EXPECT(info.cached_bytes >= 4096 && info.free_bytes < info.total_bytes);
  trim_device(3);
  EXPECT(describe_device(3).cached_bytes == 0);
}

static void bytes_cross_devices() {
  auto first = Tensor::zeros(0, RAY_ASCEND_FLOAT32, {2, 1});
  EXPECT(first.shape() == Shape{2, 1} && first.device() == 0 && first.bytes() == 8);
  EXPECT(first.to_vector<float>() == Floats{0, 0});
  first.write(Floats{1, 2}.data(), 8);
  auto second = Tensor::zeros(1, RAY_ASCEND_FLOAT32, {2, 1});
  auto host = Tensor::zeros(RAY_ASCEND_CPU, RAY_ASCEND_FLOAT32, {2, 1});
  second.copy_from(first);
  host.copy_from(second);
  host.mutable_data<float>()[0] = 5;
  EXPECT(host.to_vector<float>() == Floats{5, 2});
  THROWS(INVALID_ARGUMENT, "another type", host.data<int32_t>());
  THROWS(INVALID_ARGUMENT, "takes 8 bytes", first.write("", 1));
  THROWS(INVALID_ARGUMENT, "is NULL", Tensor().bytes());
  EXPECT(Tensor::from_vector(0, Floats{}).data() == nullptr);
}

static void wrapped_memory_is_given_back_once() {
  auto memory = std::make_shared<Floats>(Floats{1, 2});
  auto tensor = Tensor::wrap(RAY_ASCEND_CPU, RAY_ASCEND_FLOAT32, {2}, memory->data(), memory);
  tensor.write(Floats{3, 4}.data(), 8);
  EXPECT(*memory == Floats{3, 4} && memory.use_count() == 2);
  tensor = {};
  EXPECT(memory.use_count() == 1);
  THROWS(INVALID_ARGUMENT, "dtype", Tensor::wrap(RAY_ASCEND_CPU, 0, {2}, memory->data(), memory));
  EXPECT(memory.use_count() == 1);
}

static void a_part_keeps_its_parent_and_overlap_is_refused() {
  auto whole = std::make_shared<Tensor>(Tensor::from_vector(RAY_ASCEND_CPU, Floats{1, 2, 3}));
  auto part = [&](size_t start) {
    return Tensor::wrap(RAY_ASCEND_CPU, RAY_ASCEND_FLOAT32, {2}, whole->mutable_data<float>() + start, whole);
  };
  Tensor first = part(0), second = part(1);
  whole.reset();
  THROWS(INVALID_ARGUMENT, "overlap", first.copy_from(second));
  EXPECT(second.to_vector<float>() == Floats{2, 3});
}

static void dlpack_shares_memory_both_ways() {
  auto tensor = Tensor::from_vector(2, Floats{1, 2, 3});
  DLManagedTensorVersioned* managed = tensor.to_dlpack();
  const DLTensor& seen = managed->tensor;
  EXPECT(managed->major == 1 && managed->flags == 0 && seen.data == tensor.data());
  EXPECT(seen.device_type == 12 && seen.device_id == 2 && seen.bits == 32 && seen.shape[0] == 3);
  auto back = Tensor::from_dlpack(managed);
  tensor.write(Floats{4, 5, 6}.data(), 12);
  tensor = {};
  EXPECT(Tensor::from_dlpack(back.to_legacy_dlpack()).to_vector<float>() == Floats{4, 5, 6});

  static int deletions = 0;
  float values[] = {7, 8};
  int64_t length = 2;
  DLTensor two_floats = {values, 1, 0, 1, 2, 32, 1, &length, nullptr, 0};
  DLManagedTensorVersioned foreign = {1, 0, nullptr, [](auto*) { ++deletions; }, 1, two_floats};
  auto read_only = Tensor::from_dlpack(&foreign);
  EXPECT(read_only.data<float>() == values);
  THROWS(INVALID_ARGUMENT, "read-only", read_only.mutable_data());
  THROWS(INVALID_ARGUMENT, "read-only", read_only.to_legacy_dlpack());
  managed = read_only.to_dlpack();
  read_only = {};
  EXPECT(managed->flags == 1 && deletions == 0);
  managed->deleter(managed);
  EXPECT(deletions == 1);
  THROWS(INVALID_ARGUMENT, "`out`", check(ray_ascend_tensor_from_dlpack(&foreign, nullptr)));
  EXPECT(deletions == 2);
}

// Calls the library after the thread's own storage is gone.
static struct AtExit {
  Tensor tensor;
  ~AtExit() { THROWS(INVALID_ARGUMENT, "", Tensor().bytes()); }
} at_exit;

int main() {
  devices_are_described();
  bytes_cross_devices();
  wrapped_memory_is_given_back_once();
  a_part_keeps_its_parent_and_overlap_is_refused();
  dlpack_shares_memory_both_ways();
  at_exit.tensor = Tensor::from_vector(RAY_ASCEND_CPU, Floats{1});
  puts("passed");
}

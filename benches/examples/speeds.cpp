// The C interface's part of `cargo xtask speeds`. It answers lines as `speeds.rs` does.

#include <chrono>
#include <iostream>
#include <ray_ascend.hpp>

using namespace ray_ascend;
using Clock = std::chrono::steady_clock;

static void require(bool is_right) {
  if (!is_right) throw std::runtime_error("the bytes that arrived are wrong");
}

template <class Work>
static void print_times(size_t runs, Work work) {
  for (size_t run = 0; run < runs; ++run) {
    const auto start = Clock::now();
    work();
    std::cout << std::chrono::duration<double>(Clock::now() - start).count() << ' ';
  }
  std::cout << std::endl;
}

int main() {
  const Client client = Client::connect();
  const Group group = Group::join(0);
  std::string job;
  for (size_t count, bytes, runs; std::cin >> job >> count >> bytes >> runs;) {
    std::vector<Tensor> tensors;
    for (size_t index = 0; index < count; ++index) {
      const std::vector<float> values(bytes / sizeof(float), float(index + 1));
      tensors.push_back(Tensor::from_vector(job == "store" ? RAY_ASCEND_CPU : 0, values));
    }
    const auto check = [&](size_t index, const Tensor& got) {
      require(got.to_vector<float>() == std::vector<float>(bytes / sizeof(float), float(index + 1)));
    };
    const auto round_trip = [&] {
      Owner owner = client.put(tensors);
      auto got = client.get(owner.handle());
      owner.release();
      return got;
    };
    if (job == "store") {
      print_times(runs, round_trip);
      const auto got = round_trip();
      for (size_t index = 0; index < count; ++index) check(index, got.at(index).second);
    } else {
      print_times(runs, [&] { group.all_reduce_many(tensors, RAY_ASCEND_SUM); });
      for (size_t index = 0; index < count; ++index) check(index, tensors[index]);
    }
  }
}

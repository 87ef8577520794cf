// Two ordinary Ray C++ actors all-reduce, and one then reads what the other put.
//
// This file is built twice: as the driver, and as the library that Ray's workers load. Its
// arguments are a one-node cluster's address, that library, a datasystem worker's address and a
// free port.

#include <ray/api.h>

#include <algorithm>
#include <iostream>
#include <ray_ascend.hpp>

using ray_ascend::Tensor;

class Trainer {
 public:
  static Trainer* Create(int rank, std::string store) { return new Trainer(rank, store); }

  // Returns the handle of the summed gradients. Only that text goes through Ray.
  std::string Step(int port) {
    ray_ascend::GroupOptions options;
    options.host = "127.0.0.1";
    options.port = port;
    options.rank = rank_;
    options.world_size = 2;
    auto group = ray_ascend::Group::join(rank_, options);

    auto gradients = Tensor::from_vector(rank_, std::vector<float>(1 << 16, rank_ + 1.5f));
    group.all_reduce(gradients, gradients, RAY_ASCEND_SUM);
    published_ = client_.put({gradients});
    return published_.handle();
  }

  std::vector<float> Read(std::string handle) {
    return client_.get(handle).at(0).second.to_vector<float>();
  }

 private:
  Trainer(int rank, const std::string& store) : rank_(rank) {
    ray_ascend::ClientOptions options;
    options.address = store.c_str();
    client_ = ray_ascend::Client::connect(options);
  }

  int rank_;
  ray_ascend::Client client_;
  ray_ascend::Owner published_;
};

RAY_REMOTE(Trainer::Create, &Trainer::Step, &Trainer::Read);

int main(int argc, char** argv) {
  // Without an address, Ray would start a cluster, and end every other one here when it stops.
  if (argc < 5 || !*argv[1]) {
    std::cerr << "usage: ray_actors RAY_ADDRESS LIBRARY STORE_ADDRESS PORT [--ray_FLAG=VALUE]...\n";
    return 2;
  }
  ray::RayConfig config;
  config.address = argv[1];
  config.code_search_path = {argv[2]};
  std::string store = argv[3];
  int port = std::stoi(argv[4]);
  ray::Init(config, argc, argv);

  auto first = ray::Actor(Trainer::Create).Remote(0, store);
  auto second = ray::Actor(Trainer::Create).Remote(1, store);
  auto handles = ray::Get(std::vector{first.Task(&Trainer::Step).Remote(port),
                                      second.Task(&Trainer::Step).Remote(port)});
  auto values = *second.Task(&Trainer::Read).Remote(*handles[0]).Get();
  std::cout << std::count(values.begin(), values.end(), 4.0f) << " of " << values.size()
            << " gradients are 4\n";
  ray::Shutdown();
}

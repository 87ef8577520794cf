// What goes wrong with a worker. It takes the address of one that wants keys, and one of none.
// The worker in the environment has a store of 64 MiB.

#include "expect.h"

using namespace ray_ascend;

static Client connect_to(const char* address) {
  ClientOptions options;
  options.address = address;
  return Client::connect(options);
}

int main(int, char** arguments) {
  THROWS(NOT_AUTHORIZED, "keys", connect_to(arguments[1]));
  THROWS(WORKER_UNAVAILABLE, arguments[2], connect_to(arguments[2]));
  Tensor large = Tensor::zeros(RAY_ASCEND_CPU, RAY_ASCEND_UINT8, {100 << 20});
  THROWS(STORE_FULL, "is full", Client::connect().put({large}));
  puts("passed");
}
